# The tests that `make conformance` leaves out. `test` is a part of the name, taken literally, and `then` a regular
# expression for what follows it. Only two reasons count:
#
#   image         names an image that has no stand-in. With real images the test runs.
#   kubeletFails  says how the real kubelet fails it in the same set-up, which AGENT=kubelet checks. If the cause
#                 lies in the host, `unless` is a shell command that succeeds on a host where the test runs.
- {test: "[DRA] control plane", image: hostpathplugin}
- {test: "[Driver: csi-hostpath]", image: hostpathplugin}
- {test: "[sig-storage] Volume metrics", image: hostpathplugin}
- {test: "[sig-storage] CSI Mock", image: csi-provisioner}
- {test: "[sig-storage] MutableCSINodeAllocatableCount", image: csi-provisioner}
- {test: "[Driver: nfs]", image: volume/nfs}
- {test: "[Driver: nfs3]", image: volume/nfs}
- {test: "[sig-storage] PersistentVolumes NFS", image: volume/nfs}
- {test: "DynamicProvisioner External", image: nfs-provisioner}
- test: "[sig-node] PrivilegedPod"
  kubeletFails: the kernel has no dummy links
  unless: unshare --net ip link add dummy1 type dummy
- test: "PLR guaranteed qos - 1 container with resize policy"
  then: '.* (cpu( & mem)? restart.* resizing (only pod-level )?cpu|mem restart.* resizing (only pod-level )?mem|(cpu|mem) restart.* resizing cpu & mem in [a-z ]*) \['
  kubeletFails: a restarted container does not get a negative OOM score without CAP_SYS_RESOURCE
  unless: choom -n -1 true
- test: "[sig-node] Summary API when querying /stats/summary should report resource usage"
  kubeletFails: with no systemd, the runtime has no cgroup of its own to report
- test: "[sig-node] ContainerMetrics [LinuxOnly] when querying /metrics/cadvisor should report container metrics"
  kubeletFails: it has no figures of block I/O for the test's containers
- {test: "[sig-node] MirrorPod when recreating a static pod it should launch successfully even if it temporarily failed termination", image: volume/nfs}
- {test: "[sig-node] ImageGarbageCollect", image: perl}
- test: "[sig-node] "
  then: '(CPU Manager|Container Runtime Conformance|Containers Lifecycle|Device Plugin|Kubelet Endpoints when|MirrorPod when kubelet|MirrorPodWithGracePeriod|OOMKiller|POD Resources|StaticPod|Swap|\w+ certificate reload).*\[NodeConformance\] \[Serial\]'
  kubeletFails: the node suite restarts the agent or the runtime through systemd; the guest's jobs run them
