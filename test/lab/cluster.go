package lab

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

const (
	// packagedRelease is the one that the script "install" takes from conda-forge.
	packagedRelease = "1.34.3"

	credentials = "/run/kubernetes"
	pki         = credentials + "/pki"
	adminConfig = credentials + "/super-admin.conf"
)

// HostSettings are the lines of a KubeletConfiguration that suit a throw-away host: it has no systemd, and shares its disk and memory.
const HostSettings = `cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
resolvConf: /etc/resolv.conf
volumePluginDir: /run/flex
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 10Mi, nodefs.available: 10Mi}
`

// AuditLog has the API server's record of nodes' requests, as lines of JSON.
const AuditLog = "/var/log/audit.log"

func (l *Lab) startControlPlane(apiFlags []string) {
	l.must(os.Setenv("KUBECONFIG", adminConfig))
	l.must(os.Setenv("KUBECACHEDIR", "/run/kubectl"))
	l.Spawn("etcd", "--data-dir=/run/etcd", "--log-level=error")
	l.Write("/run/kubeadm.yaml", fmt.Sprintf(`
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: %s}
nodeRegistration: {name: %s, criSocket: %q}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
certificatesDir: %s
encryptionAlgorithm: ECDSA-P256
kubernetesVersion: %s
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}}
`+HostSettings, NodeIP, NodeName, RuntimeEndpoint, pki, l.Do("kubeadm", "version", "--output=short")))
	l.Do("kubeadm", "init", "phase", "certs", "all", "--config=/run/kubeadm.yaml")
	l.Do("kubeadm", "init", "phase", "kubeconfig", "all", "--config=/run/kubeadm.yaml", "--kubeconfig-dir="+credentials)

	l.Write("/run/audit.yaml", "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Metadata, userGroups: ['system:nodes']}]")
	l.APIServer = l.Spawn(append([]string{"kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--advertise-address=" + NodeIP,
		"--authorization-mode=Node,RBAC", "--enable-admission-plugins=NodeRestriction", "--allow-privileged",
		"--client-ca-file=" + pki + "/ca.crt", "--tls-cert-file=" + pki + "/apiserver.crt", "--tls-private-key-file=" + pki + "/apiserver.key",
		"--kubelet-client-certificate=" + pki + "/apiserver-kubelet-client.crt", "--kubelet-client-key=" + pki + "/apiserver-kubelet-client.key",
		"--kubelet-preferred-address-types=InternalIP", "--service-cluster-ip-range=10.96.0.0/16",
		"--service-account-issuer=https://kubernetes.default.svc", "--service-account-key-file=" + pki + "/sa.pub",
		"--service-account-signing-key-file=" + pki + "/sa.key", "--enable-bootstrap-token-auth",
		"--proxy-client-cert-file=" + pki + "/front-proxy-client.crt", "--proxy-client-key-file=" + pki + "/front-proxy-client.key",
		"--requestheader-client-ca-file=" + pki + "/front-proxy-ca.crt", "--requestheader-username-headers=X-Remote-User",
		"--requestheader-group-headers=X-Remote-Group", "--audit-policy-file=/run/audit.yaml", "--audit-log-path=" + AuditLog}, apiFlags...)...)
	l.UntilSucceeds("kubectl", "get", "--raw=/readyz")
	l.Kubectl("create", "clusterrolebinding", "apiserver", "--clusterrole=system:kubelet-api-admin", "--user=kube-apiserver-kubelet-client")
	l.Controllers = l.Spawn("kube-controller-manager", "--kubeconfig="+adminConfig, "--leader-elect=false", "--secure-port=0",
		"--root-ca-file="+pki+"/ca.crt", "--service-account-private-key-file="+pki+"/sa.key", "--flex-volume-plugin-dir=/run/flex",
		"--controllers=*,bootstrapsigner", "--cluster-signing-cert-file="+pki+"/ca.crt", "--cluster-signing-key-file="+pki+"/ca.key")
	l.UntilSucceeds("kubectl", "get", "serviceaccount/default", "configmap/kube-root-ca.crt")
}

func (l *Lab) allowJoining() {
	l.Spawn("kube-scheduler", "--kubeconfig="+adminConfig, "--leader-elect=false", "--secure-port=0")
	for _, phase := range [][]string{{"upload-config", "all"}, {"bootstrap-token"}} {
		l.Do(slices.Concat([]string{"kubeadm", "init", "phase"}, phase, []string{"--config=/run/kubeadm.yaml", "--kubeconfig=" + adminConfig})...)
	}
}

// Kubectl runs kubectl as the cluster's administrator.
func (l *Lab) Kubectl(args ...string) string {
	l.t.Helper()
	return l.Do(append([]string{"kubectl"}, args...)...)
}

// Apply creates or updates the objects of a manifest in the cluster.
func (l *Lab) Apply(manifest string) {
	l.t.Helper()
	l.Write("/run/apply.yaml", "# YAML, even if it starts with a brace.\n"+manifest)
	l.Kubectl("apply", "--filename=/run/apply.yaml")
}

// KubernetesFolder returns where the script "install" puts the programs of a release, such as 1.36.8.
func KubernetesFolder(release string) string {
	if release == packagedRelease {
		return filepath.Join(checkout(), "bin/tools/kubernetes/bin")
	}
	return filepath.Join(checkout(), "bin/tools/kubernetes-"+release, "bin")
}
