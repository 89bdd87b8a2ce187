#!/bin/sh
# Install slotwise for serving into a virtual environment of its own: install.sh FOLDER
# `make install` and the Dockerfile both run this. It follows BACKEND and CMAKE_ARGS.
set -eu
"${PYTHON:-python3}" -m venv "${1:?usage: install.sh FOLDER}"
python=$(cd "$1" && pwd)/bin/python
cd "$(dirname "$0")/.."

pip() { "$python" -m pip -q --disable-pip-version-check "$@"; }
tools="cmake ninja scikit-build-core"

pip install -c requirements.lock $tools
wheel=$("$python" scripts/backend.py wheel)
pip install --force-reinstall --no-deps "$wheel"
pip install -c requirements.lock .
"$python" scripts/backend.py backends > /dev/null
pip uninstall -y $tools
echo "Installed $(dirname "$python")/slotwise"
