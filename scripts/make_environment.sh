#!/bin/sh
# Builds .venv on the newest Python for which the dependencies install.
set -eu
IFS='
'
for python in $(sh scripts/find_pythons.sh); do
    echo "Building .venv with $("$python" --version)"
    if "$python" -m venv --clear .venv && .venv/bin/python -m pip install --quiet -e '.[data]'; then
        exit 0
    fi
done
echo "Found no Python 3.11 or later, with its venv module, on which adasto installs." >&2
exit 1
