# The agent's configuration under `make run`: no cluster, and as few demands on
# the machine as can be.
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
podLogsDir: /var/lib/deckhand/try/logs
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
makeIPTablesUtilChains: false
resolvConf: ""
enableServer: false
authentication:
  webhook: {enabled: false}
authorization:
  mode: AlwaysAllow
evictionHard:
  memory.available: 100Mi
  nodefs.available: 100Mi
imageGCHighThresholdPercent: 100
