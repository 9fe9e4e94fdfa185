# shellcheck shell=bash
# Finds or installs the programs that the scripts need. Source it from the project's root.

tools=$PWD/.tools

conda_program() {
  command -v micromamba || command -v mamba || command -v conda
}

# conda_install FOLDER PACKAGE...: installs into .tools/FOLDER, unless that has been done.
conda_install() {
  local folder=$tools/$1 conda
  shift
  [ ! -e "$folder/.complete" ] || return 0
  conda=$(conda_program) || {
    echo "$* needs micromamba or conda on PATH" >&2
    return 1
  }
  echo "Installing $* from conda-forge into $folder" >&2
  rm -rf "$folder"
  mkdir -p "$tools"
  "$conda" create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@" >&2 || return 1
  touch "$folder/.complete"
}

# system_install APT_PACKAGE BREW_PACKAGE
system_install() {
  local sudo=()
  if command -v apt-get >/dev/null; then
    echo "Installing $1 with apt-get" >&2
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    ${sudo[@]+"${sudo[@]}"} apt-get update -qq >&2
    ${sudo[@]+"${sudo[@]}"} env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$1" >&2
  elif command -v brew >/dev/null; then
    echo "Installing $2 with brew" >&2
    brew install "$2" >&2
  else
    echo "Found none of micromamba, conda, apt-get and brew. Install $1 and run this again." >&2
    return 1
  fi
}

# Prints the path of a server program, installing one if there is none.
server_program() {
  command -v redis-server || command -v valkey-server || {
    if [ -e "$tools/server/.complete" ] || conda_program >/dev/null; then
      conda_install server redis-server && echo "$tools/server/bin/redis-server"
    else
      system_install redis-server redis && command -v redis-server
    fi
  }
}

# Installs PostgreSQL, PgBouncer, twemproxy, and other clients at pinned versions.
install_peers() {
  conda_install postgres postgresql
  conda_install clients python=3.12 pip nodejs
  export VERDIS_TEST_INITDB=$tools/postgres/bin/initdb
  # conda-forge has neither of these, and Debian puts them outside a user's PATH.
  local program
  for program in pgbouncer nutcracker; do
    PATH=$PATH:/usr/sbin command -v "$program" >/dev/null || system_install "$program" "$program"
  done
  VERDIS_TEST_PGBOUNCER=$(PATH=$PATH:/usr/sbin command -v pgbouncer)
  export VERDIS_TEST_PGBOUNCER
  if [ ! -e "$tools/clients/.redis-py-8.2.1-ioredis-6.2.0" ]; then
    "$tools/clients/bin/python" -m pip install --quiet --root-user-action ignore 'redis[hiredis]==8.2.1'
    PATH=$tools/clients/bin:$PATH npm install --silent --no-save --prefix "$tools/clients/node" ioredis@6.2.0
    touch "$tools/clients/.redis-py-8.2.1-ioredis-6.2.0"
  fi
}
