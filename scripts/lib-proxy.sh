# shellcheck shell=bash
# Installs what the proxy's tests and benchmark need. Source it after lib.sh.
# shellcheck disable=SC2154 # lib.sh sets $tools.

# Celery and BullMQ, beside the redis-py and ioredis of install_peers.
install_queues() {
  local folder=$tools/queues done=$tools/queues/.celery-5.7.0-bullmq-6.9.0
  [ ! -e "$done" ] || return 0
  "$tools/clients/bin/python" -m pip install --quiet --root-user-action ignore --upgrade --target "$folder/python" celery==5.7.0
  PATH=$tools/clients/bin:$PATH npm install --silent --no-save --prefix "$folder/node" bullmq@6.9.0 ioredis@6.2.0
  touch "$done"
}

# Prints the path of HAProxy, which Debian puts outside a user's PATH.
haproxy_program() {
  PATH=$PATH:/usr/sbin command -v haproxy || {
    system_install haproxy haproxy && PATH=$PATH:/usr/sbin command -v haproxy
  }
}
