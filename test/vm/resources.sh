#!/bin/bash
# Runs in the guest at each boot: sets the machine up, starts containerd, and runs that boot's tests.
set -euo pipefail
first=$([ -e /swap ] || echo yes)
if [ "$first" ]; then
	cp bin/* /usr/local/bin/
	fallocate -l 256M /swap && chmod 600 /swap && mkswap -q /swap
fi
swapon /swap
for pool in /sys/devices/system/node/node*/hugepages/hugepages-2048kB; do echo 8 >"$pool/nr_hugepages"; done
ip link add host0 type bridge
ip addr add 10.77.0.1/24 dev host0
ip link set host0 up
systemd-run --quiet --unit=containerd -p Type=notify -p Delegate=yes -p KillMode=process \
	/usr/local/bin/containerd --config=/share/testdata/containerd.toml

if [ "$first" ]; then
	ctr -n k8s.io images import --local busybox.tar >/dev/null
	cgroup.test -test.v
	vm.test -test.v -test.run FirstBoot
	exit 194
fi
vm.test -test.v -test.run AfterReboot
