//go:build cluster

package cluster

import (
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"deckhand/test/lab"
)

const clusterConfig = `
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
nodeRegistration: {criSocket: %q, taints: []}
skipPhases: [addon]
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: %s
encryptionAlgorithm: ECDSA-P256
controllerManager:
  extraArgs: [{name: flex-volume-plugin-dir, value: /run/flex}, {name: leader-elect, value: "false"}]
scheduler:
  extraArgs: [{name: leader-elect, value: "false"}]
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
` + lab.HostSettings

// A distribution is a folder with the programs of one release of Kubernetes, and the version under which they are installed.
type distribution struct{ folder, version string }

func (d distribution) kubeadm() string { return filepath.Join(d.folder, "kubeadm") }

// release is the version without its patch number, such as 1.37.
func (d distribution) release() string { return d.version[1:strings.LastIndex(d.version, ".")] }

// importImages gives a machine the images that kubeadm asks for, made from the programs themselves.
func (d distribution) importImages(machine *lab.Lab) {
	for _, image := range strings.Fields(machine.Do(d.kubeadm(), "config", "images", "list", "--kubernetes-version="+d.version)) {
		switch name, _, _ := strings.Cut(path.Base(image), ":"); name {
		case "kube-proxy", "coredns":
		case "pause": // An upgrade first checks that a Job of this image ends well.
			machine.Do("sh", "-c", "cp $(command -v busybox) /run/true")
			machine.ImportProgram(image, "/run/true")
		case "etcd":
			machine.ImportProgram(image, machine.Do("sh", "-c", "command -v etcd"))
		default:
			// Without $FROM both versions have one program. The version at its end keeps their images apart.
			machine.Do("sh", "-c", `{ cat "$0"; echo "$1"; } >"$2"`, filepath.Join(d.folder, name), d.version, "/run/"+name)
			machine.ImportProgram(image, "/run/"+name)
			machine.Do("rm", "/run/"+name)
		}
	}
}

// distributions returns those of $FROM and of $RELEASE. Without $FROM, the programs of $RELEASE stand for its first patch too.
func distributions(t *testing.T, l *lab.Lab) (from, to distribution) {
	kubeadm, err := exec.LookPath("kubeadm")
	if err != nil {
		t.Fatal(err)
	}
	to = distribution{filepath.Dir(kubeadm), l.Do(kubeadm, "version", "--output=short")}
	if version := os.Getenv("FROM"); version != "" {
		return distribution{lab.KubernetesFolder(version), "v" + version}, to
	}
	return distribution{to.folder, "v" + to.release() + ".0"}, to
}

// The control plane runs as static pods under Deckhand, so kubeadm can replace it only if the agent does its part.
func TestKubeadmMakesAndUpgradesACluster(t *testing.T) {
	lab.Run(t, lab.Options{Bare: true}, func(l *lab.Lab) {
		from, to := distributions(t, l)
		first, worker := l.Machine("first", "deckhand"), l.Machine("worker", "deckhand")
		from.importImages(first)
		first.Write("/run/kubeadm.yaml", fmt.Sprintf(clusterConfig, lab.RuntimeEndpoint, from.version))
		// The checks only warn, since they ask for a whole host's kernel modules and services.
		first.Within(5*time.Minute).Do(from.kubeadm(), "init", "--config=/run/kubeadm.yaml", "--ignore-preflight-errors=all")
		join := strings.Fields(first.Do(from.kubeadm(), "token", "create", "--print-join-command"))
		join[0] = from.kubeadm()
		worker.Do(append(join, "--ignore-preflight-errors=all", "--cri-socket="+lab.RuntimeEndpoint)...)
		l.Write("/run/admin.conf", first.Do("cat", "/etc/kubernetes/admin.conf"))
		t.Setenv("KUBECONFIG", "/run/admin.conf")
		t.Setenv("KUBECACHEDIR", "/run/kubectl")
		awaitNodes(l, 2)
		nodes := map[string]*lab.Lab{"first": first, "worker": worker}
		for name := range nodes {
			awaitRelease(l, name, from.release())
		}
		l.Apply(workload("apps/v1", "DaemonSet", "each", "selector: {matchLabels: {app: each}}", fmt.Sprintf("containers: [{name: c, image: %q}]", lab.Image)))
		awaitPlaces(l, "each", "Running", "first worker")
		containers := func() string {
			return l.Kubectl("get", "pods", "--selector=app=each", "--output=jsonpath={.items[*].status.containerStatuses[*]['containerID','restartCount','state']}")
		}
		before := containers()

		to.importImages(first)
		to.importImages(worker) // The Job may land there.
		// The cluster has no add-ons.
		upgrade := []string{"--skip-phases=addon", "--ignore-preflight-errors=SystemVerification,CoreDNSUnsupportedPlugins,CoreDNSMigration"}
		first.Within(10 * time.Minute).Do(append([]string{to.kubeadm(), "upgrade", "apply", to.version, "--yes"}, upgrade...)...)
		worker.Do(append([]string{to.kubeadm(), "upgrade", "node"}, upgrade...)...)
		for name, machine := range nodes {
			machine.Write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--kubernetes-release="+to.release())
			machine.Do("systemctl", "restart", "kubelet")
			awaitRelease(l, name, to.release())
		}

		for _, component := range []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
			l.Until(component+" of "+to.version+" to be ready", func() bool {
				state, _ := l.Try("kubectl", "get", "--namespace=kube-system", "pod", component+"-first", "--output=jsonpath={.status.containerStatuses[0]['image','ready']}")
				return strings.HasSuffix(state, ":"+to.version+" true")
			})
		}
		// A pod that starts on each node shows that the restarted agents have caught up.
		l.Apply(workload("apps/v1", "DaemonSet", "later", "selector: {matchLabels: {app: later}}", fmt.Sprintf("containers: [{name: c, image: %q}]", lab.Image)))
		awaitPlaces(l, "later", "Running", "first worker")
		if after := containers(); after != before || !strings.Contains(after, "running") {
			t.Errorf("the containers were %s, and are %s", before, after)
		}
	})
}
