#!/usr/bin/env bash
# node.sh FOLDER: a Kubernetes cluster of one node, from the files that cluster.py has written there.
# It runs in network, mount and PID namespaces of its own, and all of it ends with this process.
set -euo pipefail
(($$ == 1)) || {
  echo "node.sh must be the first process of new namespaces" >&2
  exit 2
}
cd "$1"

# The kubelet sets these for the whole machine, unless they already read as it wants.
mount --bind /proc/sys /proc/sys
mount -o remount,bind,ro /proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=sysctl-$(basename "${setting%=*}")
  echo "${setting#*=}" >"$file"
  mount --bind "$file" "/proc/sys/${setting%=*}"
done
for folder in /run /var/lib /var/log; do mount -t tmpfs -o mode=755 tmpfs "$folder"; done
mkdir -p pods /var/log/pods
mount --bind pods /var/log/pods
mount --make-rshared /

ip link set lo up
ip link add pods type bridge
ip address add 10.88.0.1/24 dev pods
ip link set pods up

start() { "$@" >"$1.log" 2>&1 & }

start etcd --data-dir /var/lib/etcd
start containerd --config containerd.toml
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 \
  --advertise-address 127.0.0.1 --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24 \
  --tls-cert-file tls/daemon.crt --tls-private-key-file tls/daemon.key --token-auth-file tokens.csv \
  --authorization-mode RBAC --service-account-issuer test \
  --service-account-key-file accounts.key --service-account-signing-key-file accounts.key
until kubectl --kubeconfig kubeconfig get --raw /readyz >/dev/null 2>&1; do sleep 0.5; done
alone=(--kubeconfig kubeconfig --leader-elect=false --secure-port 0)
start kube-controller-manager "${alone[@]}"
start kube-scheduler "${alone[@]}"
start kubelet --config kubelet.json --kubeconfig kubeconfig --hostname-override node --node-ip 10.88.0.1
touch started
wait -n
