//go:build vm

package vm

import (
	"strings"
	"testing"
	"time"
)

const labelledStorage = `
{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: ` + driverName + `}, spec: {attachRequired: false, seLinuxMount: true}}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: disk}, spec: {volumeName: disk, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}
---
{apiVersion: v1, kind: PersistentVolume, metadata: {name: disk},
  spec: {accessModes: [ReadWriteOnce], capacity: {storage: 1Mi}, csi: {driver: ` + driverName + `, volumeHandle: /srv/disk}}}`

// bindDisk does what the controller manager would.
const bindDisk = `uid=$(kubectl get pvc disk -o 'jsonpath={.metadata.uid}')
	kubectl patch pv disk -p "spec: {claimRef: {namespace: default, name: disk, uid: $uid}}"
	kubectl patch pvc disk --subresource=status -p 'status: {phase: Bound}'`

func createObjects(t *testing.T, objects string) {
	shell(t, "kubectl create --validate=false -f - <<'YAML'\n# Not JSON.\n"+objects+"\nYAML")
}

func TestSELinux(t *testing.T) {
	const kubeconfig = "/share/testdata/kubeconfig"
	t.Setenv("KUBECONFIG", kubeconfig)
	shell(t, "ip -batch testdata/uplink; mkdir /srv/host; echo private >/srv/host/file; cp disk /srv/")
	g := startPlain(t, "--kubeconfig="+kubeconfig+" --feature-gates=SELinuxMount=true")
	serveDriver(t)
	const label = "system_u:object_r:container_file_t:"

	step(t, "a pod may use its own volumes, and is denied the host's files", func(t *testing.T) {
		shell(t, "kubectl create secret generic page --from-literal=text=stored")
		createObjects(t, podManifest("confined", `nodeName: node1, securityContext: {seLinuxOptions: {level: "s0:c1,c2"}},
  volumes: [{name: scratch, emptyDir: {}}, {name: page, secret: {secretName: page}}, {name: host, hostPath: {path: /srv/host}}]`,
			`volumeMounts: [{name: scratch, mountPath: /scratch}, {name: scratch, mountPath: /part, subPath: part}, {name: page, mountPath: /page},
  {name: page, mountPath: /text, subPath: text}, {name: host, mountPath: /host}]`))
		g.expectInside(t, "confined", "cat /proc/self/attr/current", "system_u:system_r:container_t:s0:c1,c2")
		g.expectInside(t, "confined", "set -e; for f in /scratch/a /part/b /dev/termination-log; do cat /page/text /text /etc/hosts >$f; done; echo used", "used")
		g.expectInside(t, "confined", "cat /host/file", "Permission denied")
		shell(t, `kubectl patch secret page -p '{"stringData": {"text": "changed"}}'`)
		awaitOutput(t, "cat /var/lib/kubelet/pods/*/volumes/*secret/page/text", "changed")
		g.expectInside(t, "confined", "cat /page/text", "changed")
	})

	withDisk := func(t *testing.T, name, level, policy string) {
		createObjects(t, podManifest(name, `nodeName: node1, securityContext: {seLinuxOptions: {level: "`+level+`"}, `+policy+`},
  volumes: [{name: disk, persistentVolumeClaim: {claimName: disk}}]`, "volumeMounts: [{name: disk, mountPath: /disk}]"))
	}
	step(t, "a volume is mounted with its pod's label", func(t *testing.T) {
		createObjects(t, labelledStorage)
		shell(t, bindDisk)
		withDisk(t, "first", "s0:c3,c4", "")
		g.expectInside(t, "first", "echo stored >/disk/file && grep /disk /proc/self/mounts", `context="`+label+`s0:c3,c4"`)
	})
	step(t, "a pod with another label waits, across a restart", func(t *testing.T) {
		withDisk(t, "second", "s0:c5,c6", "")
		awaitOutput(t, "deckhand why second", "conflicting SELinux labels")
		awaitOutput(t, "curl -sS 127.0.0.1:10255/metrics", `mismatch_errors_total{access_mode="RWO",volume_plugin="kubernetes.io/csi/`+driverName+`"} 1`)
		before := g.containers(t)
		g.startAgent(t)
		awaitOutput(t, "deckhand why second", "conflicting SELinux labels")
		time.Sleep(10 * time.Second)
		g.expectSame(t, before)
		g.expectInside(t, "first", "cat /disk/file", "stored")
	})
	step(t, "it gets the volume once that is free", func(t *testing.T) {
		shell(t, "kubectl delete pod first")
		g.expectInside(t, "second", "grep -q stored /disk/file && grep /disk /proc/self/mounts", `context="`+label+`s0:c5,c6"`)
	})
	step(t, "with the policy Recursive, the files are relabelled", func(t *testing.T) {
		shell(t, "kubectl delete pod second")
		withDisk(t, "third", "s0:c7,c8", "seLinuxChangePolicy: Recursive")
		g.expectInside(t, "third", "cat /disk/file", "stored")
		got := shell(t, "stat -c %C /var/lib/kubelet/pods/*/volumes/*csi/disk/mount/file; grep globalmount /proc/self/mounts")
		if !strings.HasPrefix(got, label+"s0:c7,c8") || strings.Contains(got, "context=") {
			t.Errorf("the file and its mount:\n%s", got)
		}
	})
}
