from . import datasets as datasets
from . import landscapes as landscapes
from . import noise as noise
from . import plot as plot
from . import stats as stats
from .engine.execution import Execution as Execution
from .engine.record import Record as Record
from .engine.record import last_step as last_step
from .engine.record import running_max as running_max
from .engine.record import running_mean as running_mean
from .engine.record import running_sum as running_sum
from .engine.simulate import simulate as simulate
from .engine.step import State as State
from .engine.step import Stepper as Stepper
from .optim.adaptive import adaptive as adaptive
from .optim.schedules import power_law as power_law
from .problems.problem import CriticalPoint as CriticalPoint
from .problems.problem import Problem as Problem
from .results.result import Result as Result
from .results.result import load as load
from .results.status import Status as Status

__version__: str
