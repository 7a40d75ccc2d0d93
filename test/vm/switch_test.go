//go:build vm

package vm

import (
	"fmt"
	"os"
	"strings"
	"testing"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	nodeFlags = "--config=/etc/kubernetes/kubelet.yaml --kubeconfig=/etc/kubernetes/kubelet.conf --node-ip=10.77.0.1"
	// switchCommand allows for an emulated CPU.
	switchCommand = "deckhand switch --timeout=15m"
	switchRecord  = "cat /var/lib/deckhand/switch/switch.json"
)

// startAPIServer runs it with no controllers and no scheduler, until the next reboot.
func startAPIServer(t *testing.T) {
	t.Setenv("KUBECONFIG", "/etc/kubernetes/super-admin.conf")
	shell(t, `pki=/etc/kubernetes/pki
		systemd-run --unit=etcd etcd --data-dir=/var/lib/etcd --log-level=error
		systemd-run --unit=apiserver -p Restart=always kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=10.77.0.1 \
			--authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --disable-admission-plugins=ServiceAccount \
			--client-ca-file=$pki/ca.crt --tls-cert-file=$pki/apiserver.crt --tls-private-key-file=$pki/apiserver.key \
			--service-cluster-ip-range=10.96.0.0/16 --service-account-issuer=https://kubernetes.default.svc \
			--service-account-key-file=$pki/sa.pub --service-account-signing-key-file=$pki/sa.key`)
	awaitOutput(t, "kubectl get --raw=/readyz >/dev/null && echo serving", "serving")
}

// serve makes a pod that serves its Secret.
func serve(t *testing.T, name, limits string) {
	shell(t, fmt.Sprintf(`kubectl create -f - <<'YAML'
apiVersion: v1
kind: Pod
metadata: {name: %s}
spec: {nodeName: node1, volumes: [{name: page, secret: {secretName: page}}], containers: [{name: %[1]s, image: "localhost/busybox:1",
  command: [sh, -c, "trap exit TERM; httpd -f -h /page & wait"], resources: {limits: {%s}}, volumeMounts: [{name: page, mountPath: /page}]}]}
YAML`, name, limits))
	awaitOutput(t, "kubectl get pod "+name, "1/1")
}

func awaitAgent(t *testing.T, version string) {
	awaitOutput(t, `kubectl get node node1 -o 'jsonpath={.status.nodeInfo.kubeletVersion} {.status.allocatable.example\.com/gadget}'`, version+" 1")
}

// installKubelet installs a version of a package that is laid out as upstream's, and like it restarts the unit.
func installKubelet(t *testing.T, version string) {
	shell(t, `cd "$(mktemp -d)"
		mkdir -p p/{DEBIAN,usr/bin,usr/lib/systemd/system/kubelet.service.d}
		ln -s /usr/local/bin/kubelet p/usr/bin/
		printf '%s\n' 'Package: kubelet' 'Version: `+version+`' 'Architecture: all' 'Maintainer: none' 'Description: the kubelet' >p/DEBIAN/control
		printf '%s\n' '#!/bin/sh' 'systemctl daemon-reload' 'systemctl try-restart kubelet' >p/DEBIAN/postinst
		chmod +x p/DEBIAN/postinst
		printf '%s\n' [Service] ExecStart=/usr/bin/kubelet Restart=always RestartSec=10 [Install] WantedBy=multi-user.target >p/usr/lib/systemd/system/kubelet.service
		printf '%s\n' [Service] 'Environment="KUBELET_ARGS=`+nodeFlags+`"' EnvironmentFile=-/etc/default/kubelet ExecStart= \
			'ExecStart=/usr/bin/kubelet $KUBELET_ARGS $KUBELET_EXTRA_ARGS' >p/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf
		dpkg-deb --build p kubelet.deb
		dpkg --install kubelet.deb`)
}

// expectProgram checks the name and the program of the process of kubelet.service.
func expectProgram(t *testing.T, want string) {
	t.Helper()
	got := shell(t, "cd /proc/$(systemctl show --value -p MainPID kubelet); echo $(cat comm) $(readlink exe)")
	if want = "kubelet " + want; got != want {
		t.Errorf("the unit's process is %q, want %q", got, want)
	}
}

// expectOutput runs a command, and checks its exit code and parts of its output.
func expectOutput(t *testing.T, script string, code int, parts ...string) {
	t.Helper()
	said := shell(t, script+" 2>&1 && echo exit 0 || echo exit $?")
	t.Logf("%s\n%s", script, said)
	for _, part := range append(parts, fmt.Sprint("exit ", code)) {
		if !strings.Contains(said, part) {
			t.Fatalf("it did not say %q", part)
		}
	}
}

// leave deletes a pod whose preStop hook counts its runs, and whose container then lasts until /root/end exists.
func leave(t *testing.T, name string) {
	shell(t, fmt.Sprintf(`kubectl create -f - <<'YAML'
apiVersion: v1
kind: Pod
metadata: {name: %s}
spec: {nodeName: node1, hostNetwork: true, terminationGracePeriodSeconds: 3600, volumes: [{name: out, hostPath: {path: /root}}],
  containers: [{name: %[1]s, image: "localhost/busybox:1", command: [sh, -c, "until [ -e /out/end ]; do sleep 1; done"], volumeMounts: [{name: out, mountPath: /out}],
    lifecycle: {preStop: {exec: {command: [sh, -c, "echo ran >>/out/%[1]s"]}}}}]}
YAML`, name))
	awaitOutput(t, "kubectl get pod "+name, "1/1")
	shell(t, "kubectl delete --wait=false pod "+name)
	awaitOutput(t, "cat /root/"+name, "ran")
}

const staticPod = `apiVersion: v1
kind: Pod
metadata:
  name: store
spec: {hostNetwork: true, containers: [{name: store, image: "localhost/busybox:1"}]}
`

func TestSwitchThereAndBack(t *testing.T) {
	g := newPackaged(t)
	shell(t, `apt install ./dist/deckhand_*.deb
		cp busybox.tar /usr/share/deckhand/examples/deviceplugin.tar /var/lib/deckhand/images/
		systemctl enable --now deckhand-containerd
		kubeadm init phase certs all --config=testdata/kubeadm.yaml
		kubeadm init phase kubeconfig all --config=testdata/kubeadm.yaml
		cp testdata/switch.yaml /etc/kubernetes/kubelet.yaml
		mkdir -p /etc/kubernetes/manifests
		cp /usr/share/deckhand/examples/deviceplugin.yaml /etc/kubernetes/manifests/`)
	installKubelet(t, "1")
	startAPIServer(t)
	deckhand := strings.TrimPrefix(shell(t, "deckhand --kubernetes-release=1.34 --version"), "Kubernetes ")
	kubelet := strings.TrimPrefix(shell(t, "kubelet --version"), "Kubernetes ")
	shell(t, "systemctl enable --now kubelet; kubectl create secret generic page --from-literal=index.html=stored")
	awaitAgent(t, kubelet)
	serve(t, "pinned", "cpu: 1, memory: 64Mi, example.com/gadget: 1")
	before := g.containers(t)

	// Each new pod shows that the agent has settled, and that it knows which CPUs are held.
	expect := func(t *testing.T, newcomer, limits string, shares facts) {
		serve(t, newcomer, limits)
		before[newcomer] = g.containers(t)[newcomer]
		for name, want := range shares {
			if got := g.share(t, name); got != want {
				t.Errorf("%s has %s, want %s", name, got, want)
			}
		}
		g.expectSame(t, before)
	}
	step(t, "a switch that fails returns by itself", func(t *testing.T) {
		shell(t, "touch /var/lib/kubelet/deckhand") // No check sees that Deckhand cannot make its folder.
		expectOutput(t, switchCommand, 2, "Deckhand keeps exiting", "Returned: the node is Ready under the kubelet")
		shell(t, "rm /var/lib/kubelet/deckhand; test ! -e /etc/systemd/system/kubelet.service.d/zz-deckhand.conf")
		expectProgram(t, "/usr/local/bin/kubelet")
		g.expectSame(t, before)
	})
	step(t, "the default arguments spare a kubelet's node", func(t *testing.T) {
		shell(t, "if systemctl start deckhand; then exit 1; fi")
		awaitOutput(t, "journalctl -u deckhand", "Not starting: kubelet.service is running")
		shell(t, "systemctl stop kubelet")
		awaitOutput(t, "journalctl -u deckhand", "this node has a cluster's pods")
		shell(t, "systemctl stop deckhand; test ! -e /var/lib/kubelet/deckhand/handover.json")
	})
	step(t, "to Deckhand and back by hand", func(t *testing.T) {
		shell(t, "echo 'DECKHAND_ARGS="+nodeFlags+"' >>/etc/default/deckhand; systemctl start deckhand")
		awaitAgent(t, deckhand)
		expect(t, "second", "cpu: 1, memory: 64Mi", facts{"pinned": "cpus 1 device 1:5", "second": "cpus 2 device"})
		awaitOutput(t, "deckhand topology", "example.com/gadget=0: ")
		expectOutput(t, "systemctl start kubelet", 1)
		shell(t, "systemctl stop kubelet; systemctl stop deckhand; systemctl start kubelet")
		awaitOutput(t, "journalctl -t deckhand", "The kubelet can take over")
		awaitAgent(t, kubelet)
	})
	step(t, "a switch outlives its command and its worker", func(t *testing.T) {
		leave(t, "leaving")
		shell(t, switchCommand+` >/root/said 2>&1 &
			await() { until grep -q "$1" /root/said; do kill -0 $! || { cat /root/said; exit 1; }; sleep 0.5; done; }
			await 'Waiting: container leaving'
			touch /root/end
			await Stopping
			kill -9 $!; systemctl stop deckhand-switch`)
		awaitOutput(t, "systemctl show -p ActiveState kubelet", "=active") // A worker that is asked to stop leaves an agent.
		shell(t, "systemctl start deckhand-switch; systemctl kill --kill-who=main --signal=KILL deckhand-switch")
		expectOutput(t, switchCommand, 0, "Containers that kept running: 3.", "Switched: the node is Ready under Deckhand")
		expectProgram(t, "/usr/bin/deckhand")
		if runs := shell(t, "cat /root/leaving"); runs != "ran" {
			t.Errorf("the preStop hook wrote %q", runs)
		}
		g.expectSame(t, before)
	})
	step(t, "packages leave the choice alone", func(t *testing.T) {
		installKubelet(t, "2")
		expectOutput(t, "dpkg --remove deckhand", 1, "deckhand switch --back")
		expectOutput(t, switchCommand, 0, "Nothing to do")
		expectProgram(t, "/usr/bin/deckhand")
	})
	step(t, "going back keeps a static pod that Deckhand made", func(t *testing.T) {
		must(t, os.WriteFile(manifests+"/store.yaml", []byte(staticPod), 0o600))
		before["store"] = g.running(t, "store")
		expectOutput(t, switchCommand+" --back", 0, "default/store-node1: to keep it running", "Containers that kept running: 4.")
		expectProgram(t, "/usr/local/bin/kubelet")
		expect(t, "shared", "", facts{"pinned": "cpus 1 device 1:5", "second": "cpus 2 device", "shared": "cpus 0 device"})
		awaitOutput(t, "kubectl get pods --no-headers | grep -cE '1/1 +Running +0 '", "5")
	})
	step(t, "a switch with offline boot, which the reboot interrupts", func(t *testing.T) {
		shell(t, `(umask 077; head -c 32 /dev/urandom | base64 >/etc/deckhand/offline.key)
			echo 'KUBELET_EXTRA_ARGS=--offline-boot --offline-boot-key-file=/etc/deckhand/offline.key' >/etc/default/kubelet
			`+switchCommand+` >/dev/null 2>&1 &`)
		awaitOutput(t, switchRecord, `"phase":"verifying"`)
		t.Log(shell(t, switchRecord))
		shell(t, "systemctl stop deckhand-switch") // Or it could end before the machine is down.
		awaitOutput(t, "ls /var/lib/kubelet/deckhand/offline | wc -l", "3")
		awaitOutput(t, "deckhand why store", "is running and ready")
		g.expectSame(t, before)
		shell(t, "systemctl stop apiserver etcd")
	})
}

func TestRebootedUnderDeckhand(t *testing.T) {
	g := newPackaged(t)
	step(t, "with no API server", func(t *testing.T) {
		for _, name := range []string{"pinned", "second", "shared"} {
			awaitOutput(t, "curl -sS "+readyAt(t, name), "stored")
		}
		expectProgram(t, "/usr/bin/deckhand")
		if got := g.share(t, "pinned"); got != "cpus 1 device 1:5" {
			t.Errorf("pinned has %s", got)
		}
		awaitOutput(t, "deckhand why", "the 3 that --offline-boot stored")
	})
	g.running(t, "store")
	before := g.containers(t)
	step(t, "the switch ends by itself", func(t *testing.T) {
		startAPIServer(t)
		awaitOutput(t, "kubectl get pod pinned -o yaml", before["pinned"])
		awaitOutput(t, switchRecord, `"phase":"switched"`)
		awaitOutput(t, "systemctl cat deckhand-switch", "No files found")
		g.expectSame(t, before)
	})
	step(t, "going back", func(t *testing.T) {
		expectOutput(t, switchCommand+" --back", 2, "unknown flag: --offline-boot", "Nothing was changed")
		shell(t, "rm /etc/default/kubelet; systemctl restart kubelet")
		expectOutput(t, switchCommand+" --back", 0, "Containers that kept running: 5.", "Switched: the node is Ready under the kubelet")
		g.expectSame(t, before)
		all, err := g.runtime.ListContainers(t.Context(), &cri.ListContainersRequest{})
		must(t, err)
		for _, c := range all.GetContainers() {
			if c.GetMetadata().GetName() == "pinned" && c.GetId() != before["pinned"] {
				t.Error("the container of the last boot is left, for which the kubelet can fail a pod with a device")
			}
		}
		shell(t, "systemctl stop apiserver etcd")
	})
}

func TestRebootedUnderTheKubelet(t *testing.T) {
	g := newPackaged(t)
	// A machine's memory can differ by a few pages from boot to boot, and the kubelet then refuses its own file.
	// It has already accepted the one that Deckhand wrote, before the reboot.
	shell(t, "rm -f /var/lib/kubelet/memory_manager_state")
	awaitOutput(t, "curl -sS http://127.0.0.1:10255/pods", "store-node1")
	until(t, "the static pod", func() bool { return g.containers(t)["store"] != "" })
	expectProgram(t, "/usr/local/bin/kubelet")
}
