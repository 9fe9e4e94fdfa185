# shellcheck shell=bash
# Sets up Python for the package's scripts. Source it from the project's root, after scripts/lib.sh.

# shellcheck disable=SC2154
python_home=$tools/python-package
python=$python_home/bin/python

# Installs the pinned requirements, unless that has been done.
install_python() {
  cmp -s python/requirements.txt "$python_home/requirements.txt" && return
  local base=python3
  if conda_program >/dev/null; then
    conda_install clients python=3.12 pip nodejs
    base=$tools/clients/bin/python
  elif ! python3 -c 'import ensurepip' 2>/dev/null; then
    system_install python3-venv python
  fi
  "$base" -c 'import sys; sys.exit("This needs Python 3.11 or later, or micromamba." if sys.version_info < (3, 11) else 0)'
  "$base" -m venv --clear "$python_home"
  "$python" -m pip install --quiet --requirement python/requirements.txt
  cp python/requirements.txt "$python_home"
}

# Installs the oldest redis-py that the package claims into a folder of its own, and prints the folder.
oldest_redis_py() {
  local version=5.0.1
  local folder=$tools/redis-py-$version
  grep -qF "\"redis>=$version\"" pyproject.toml || {
    echo "pyproject.toml claims another oldest redis-py than $version." >&2
    return 1
  }
  if [ ! -e "$folder/.complete" ]; then
    "$python" -m pip install --quiet --no-deps --upgrade --target "$folder" "redis==$version" >&2 || return 1
    touch "$folder/.complete"
  fi
  echo "$folder"
}

# install_package FOLDER [MATURIN_FLAG]...: builds the wheel, and unpacks it into FOLDER.
install_package() {
  local folder=$1
  shift
  rm -rf "$folder"
  "$python_home/bin/maturin" build --quiet --interpreter "$python" --target-dir target --out "$folder" "$@"
  "$python" -m pip install --quiet --no-deps --target "$folder" "$folder"/*.whl
}

# Builds the package for the tests and the demo, and names the Python that can import it.
build_debug_package() {
  install_python
  install_package target/python-debug
  export VERDIS_TEST_PYTHON=$python PYTHONPATH=$PWD/target/python-debug
}
