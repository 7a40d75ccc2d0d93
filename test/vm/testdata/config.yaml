apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
staticPodPath: /etc/kubernetes/manifests
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
address: 127.0.0.1
readOnlyPort: 10255
makeIPTablesUtilChains: false
# cgroupDriver is left out, since the runtime names it.
failSwapOn: false
memorySwap: {swapBehavior: LimitedSwap}
podPidsLimit: 100
evictionHard: {memory.available: 100Mi}
reservedSystemCPUs: 0-1
reservedMemory: [{numaNode: 0, limits: {memory: 100Mi}}]
cpuManagerPolicy: static
cpuManagerPolicyOptions: {full-pcpus-only: "true"}
memoryManagerPolicy: Static
topologyManagerPolicy: single-numa-node
