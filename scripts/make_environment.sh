#!/bin/sh
# Builds .venv on the newest Python, 3.11 or later, for which the dependencies install.
# Set PYTHON to choose one yourself.
set -eu

candidates() {
    if [ -n "${PYTHON:-}" ]; then
        echo "$PYTHON"
        return
    fi
    echo "$PATH" | tr : '\n' | while read -r folder; do
        printf '%s\n' "$folder"/python3 "$folder"/python3.[1-9][0-9]
    done
    printf '%s\n' "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/python3
}

describe='
import sys, sysconfig
usual = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
if usual and sys.version_info >= (3, 11) and sys.version_info.releaselevel == "final":
    print(sys.hexversion, sys.executable)'

found=$(candidates | while read -r python; do
    "$python" -c "$describe" 2>/dev/null </dev/null || true
done | sort -rnu | cut -d ' ' -f 2-)

if [ -z "$found" ]; then
    echo "adasto needs Python 3.11 or later, and found none." >&2
    exit 1
fi

IFS='
'
for python in $found; do
    echo "Building .venv with $("$python" --version)"
    if "$python" -m venv --clear .venv && .venv/bin/python -m pip install --quiet -e '.[data]'; then
        exit 0
    fi
done
echo "The dependencies did not install on any Python found." >&2
exit 1
