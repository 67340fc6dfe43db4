from .assertions import assert_converges as assert_converges
from .assertions import assert_escapes as assert_escapes
from .assertions import assert_lower as assert_lower
from .assertions import assert_mean as assert_mean
from .assertions import assert_probability as assert_probability
from .assertions import assert_rate as assert_rate
