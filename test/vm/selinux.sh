#!/bin/bash
# Runs in the guest, whose kernel has SELinux and no policy yet.
set -euo pipefail
{ cat testdata/selinux.cil; printf '(category %s)\n' c{0..1023}; echo "(categoryorder ($(echo c{0..1023})))"; } >/run/policy.cil
secilc --output=/run/policy --filecontext=/dev/null /run/policy.cil
install -D /dev/stdin /etc/selinux/config <<<$'SELINUX=enforcing\nSELINUXTYPE=guest'
install -D /dev/stdin /etc/selinux/guest/contexts/lxc_contexts <<-EOF
	process = "system_u:system_r:container_t:s0"
	file = "system_u:object_r:container_file_t:s0"
EOF
mountpoint -q /sys/fs/selinux || mount -t selinuxfs selinuxfs /sys/fs/selinux
dd if=/run/policy of=/sys/fs/selinux/load bs=16M status=none # The kernel wants it in one write.
echo 1 >/sys/fs/selinux/enforce
mkdir -p /var/lib/containerd
chcon system_u:object_r:image_file_t:s0 /var/lib/containerd
source testdata/start-runtime
vm.test -test.v -test.timeout=0 -test.run SELinux
