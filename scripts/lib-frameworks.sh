# shellcheck shell=bash
# Installs what the comparison of frameworks needs. Source it after lib.sh and lib-proxy.sh.
# shellcheck disable=SC2154 # lib.sh sets $tools.

# install_environment FOLDER REQUIREMENTS: makes .tools/FOLDER, unless that has been done.
install_environment() {
  local folder=$tools/$1
  cmp -s "$2" "$folder/requirements.txt" && return
  conda_install clients python=3.12 pip nodejs
  "$tools/clients/bin/python" -m venv --clear "$folder"
  "$folder/bin/python" -m pip install --quiet --requirement "$2"
  cp "$2" "$folder/requirements.txt"
}

install_python_frameworks() {
  install_environment frameworks bench/frameworks/requirements.txt
  install_environment frameworks-arq bench/frameworks/requirements-arq.txt
}

install_frameworks() {
  install_python_frameworks
  install_queues
  command -v sidekiq >/dev/null || {
    command -v apt-get >/dev/null || {
      echo "Install Sidekiq, with \`gem install sidekiq -v 6.4.1\`, and run this again." >&2
      return 1
    }
    system_install ruby-sidekiq ruby-sidekiq
  }
}
