#!/bin/sh
# Installs adasto as a user would, in empty folders, and runs the main job there:
# from a wheel on the oldest Python found, and from a git URL on the newest.
set -eu
root=$(pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
.venv/bin/python -m pip wheel --quiet --no-deps --wheel-dir "$scratch" .

check() {
    echo "Installing $2 with $("$1" --version)"
    cd "$(mktemp -d -p "$scratch")"
    "$1" -m venv env
    env/bin/python -m pip install --quiet "$2"
    env/bin/adasto escape --runs 2000 --steps 2000 --save result.nc
    env/bin/adasto show result.nc
    test -s escape.png
    cd "$root"
}

pythons=$(sh scripts/find_pythons.sh)
check "$(echo "$pythons" | tail -n 1)" "$(echo "$scratch"/*.whl)"
check "$(.venv/bin/python -c 'import sys; print(sys.executable)')" "git+file://$root"
