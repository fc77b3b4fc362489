apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
failSwapOn: false
oomScoreAdj: 0
resolvConf: ""
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%"}
# For `kubectl logs`. Only the test's own network can reach it.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
# After a boot the kubelet sometimes posts NotReady first. At the default, that adds 10 s to a timed roll by chance.
nodeStatusUpdateFrequency: 1s
nodeStatusReportFrequency: 5m
