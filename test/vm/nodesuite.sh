#!/bin/bash
# Runs in the guest: Kubernetes' node suite, which starts and restarts the agent itself.
set -euo pipefail
ip -batch testdata/uplink
cp bin/{containerd*,ctr} /usr/local/bin/
cp -r suite /opt/
install -D -t /etc/cni/net.d testdata/nodesuite/pods.conflist
mkdir -p /opt/cni && ln -s /usr/lib/cni /opt/cni/bin
sed 's|localhost/busybox:1|localhost/deckhand/pause:1|' testdata/containerd.toml >/etc/containerd.toml
# Tests stop and start it, so a transient unit would not do.
printf '%s\n' '[Service]' Type=notify Delegate=yes KillMode=process OOMScoreAdjust=-999 \
	'ExecStart=/usr/local/bin/containerd --config=/etc/containerd.toml' >/etc/systemd/system/containerd.service
systemctl start containerd

# stand_in ARCHIVE IMAGE PATTERN [NAME...]: gives an image the names of the suite's that match, and further ones.
stand_in() {
	ctr -n k8s.io images import --local "$1" >/dev/null
	# shellcheck disable=SC2046
	ctr -n k8s.io images tag --local --force "localhost/$2:1" $(grep -E "^registry.k8s.io.*/($3):" suite/images) "${@:4}" >/dev/null
}
# Two of the names stand only in the tests' own source.
stand_in busybox.tar busybox 'busybox|nginx' registry.k8s.io/e2e-test-images/busybox:1.36.1-1
stand_in images/sample-device-plugin.tar sample-device-plugin sample-device-plugin registry.k8s.io/e2e-test-images/sample-device-plugin:1.8.0
stand_in images/pause.tar deckhand/pause pause
stand_in images/agnhost.tar agnhost agnhost
# Tests compare a container's image with its spec, and the runtime reports an image's first name. So it keeps the newest alone.
ctr -n k8s.io images ls -q | grep /agnhost: | sort -V | head -n -1 | xargs ctr -n k8s.io images rm >/dev/null

cd /opt/suite
mapfile -t flags <flags
mkdir /share/logs
common=(--host=https://10.0.2.2:6443 --bearer-token=guest --node-name=node1 --report-dir=/share/logs --test.timeout=0)
./e2e_node.test "${common[@]}" --run-kubelet-mode --server-start-timeout=10m --kubelet-flags=--node-ip=10.0.2.15 \
	--kubelet-config-file=/share/testdata/nodesuite/config.yaml &
until curl -fs 127.0.0.1:10248/healthz; do kill -0 $! && sleep 3 || exit 1; done
./ginkgo "${flags[@]}" -v --no-color --silence-skips --fail-on-empty ./e2e_node.test -- "${common[@]}" \
	--start-services=false --prepull-images=false --dns-domain=cluster.local \
	--container-runtime-process-name=/usr/local/bin/containerd --container-runtime-pid-file=
