#!/bin/sh
# Prints each usable Python, 3.11 or later, newest first. PYTHON names the only one to consider.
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
import ensurepip, sys, sysconfig
usual = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
if usual and sys.version_info >= (3, 11) and sys.version_info.releaselevel == "final":
    print(sys.hexversion, sys._base_executable)'

candidates | while read -r python; do
    "$python" -c "$describe" 2>/dev/null </dev/null || true
done | sort -rnu | cut -d ' ' -f 2-
