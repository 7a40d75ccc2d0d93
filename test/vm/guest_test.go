//go:build vm

package vm

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/internal/unixgrpc"
)

const manifests = "/etc/kubernetes/manifests"

// A guest is the agent and containerd, as systemd services.
type guest struct{ runtime cri.RuntimeServiceClient }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func until(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(5 * time.Minute); !done(); time.Sleep(time.Second) {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain for %s", what)
		}
	}
}

func command(t *testing.T, name string, args ...string) string {
	t.Helper()
	output, err := exec.CommandContext(t.Context(), name, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v: %s", name, args, err, output)
	}
	return strings.TrimSpace(string(output))
}

func newGuest(t *testing.T) *guest {
	conn, err := unixgrpc.Client("/run/containerd/containerd.sock")
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	must(t, os.MkdirAll(manifests, 0o755))
	must(t, os.WriteFile("/etc/systemd/system/deckhand.service",
		[]byte("[Service]\nExecStart=/usr/local/bin/deckhand --config=/share/testdata/config.yaml --node-ip=10.77.0.1 -v=2\n"), 0o644))
	return &guest{cri.NewRuntimeServiceClient(conn)}
}

func (g *guest) startAgent(t *testing.T) {
	command(t, "systemctl", "restart", "deckhand")
	until(t, "the agent", func() bool { _, err := g.pods(t); return err == nil })
}

func (g *guest) add(t *testing.T, name, resources string) {
	must(t, os.WriteFile(filepath.Join(manifests, name+".yaml"), fmt.Appendf(nil, `{apiVersion: v1, kind: Pod, metadata: {name: %s},
		spec: {hostNetwork: true, containers: [{name: %[1]s, image: "localhost/busybox:1", resources: {%s}}]}}`, name, resources), 0o644))
}

func (g *guest) remove(t *testing.T, name string) {
	must(t, os.Remove(filepath.Join(manifests, name+".yaml")))
}

func (g *guest) pods(t *testing.T) (list v1.PodList, err error) {
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://127.0.0.1:10255/pods", nil)
	must(t, err)
	reply, err := http.DefaultClient.Do(request)
	if err != nil {
		return list, err
	}
	defer func() { _ = reply.Body.Close() }()
	err = json.NewDecoder(reply.Body).Decode(&list)
	return list, err
}

// pod returns the agent's view of a pod, which is empty if it has none.
func (g *guest) pod(t *testing.T, name string) v1.Pod {
	list, err := g.pods(t)
	must(t, err)
	for _, pod := range list.Items {
		if pod.Name == name+"-node1" {
			return pod
		}
	}
	return v1.Pod{}
}

func (g *guest) podCgroup(t *testing.T, name string) string {
	pod := g.pod(t, name)
	uid := strings.ReplaceAll(string(pod.UID), "-", "_")
	if pod.Status.QOSClass == v1.PodQOSBurstable {
		return "/sys/fs/cgroup/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod" + uid + ".slice"
	}
	return "/sys/fs/cgroup/kubepods.slice/kubepods-pod" + uid + ".slice"
}

// containers returns the ids of those that run, by name.
func (g *guest) containers(t *testing.T) map[string]string {
	list, err := g.runtime.ListContainers(t.Context(), &cri.ListContainersRequest{})
	must(t, err)
	ids := map[string]string{}
	for _, c := range list.Containers {
		if c.State == cri.ContainerState_CONTAINER_RUNNING {
			ids[c.Metadata.Name] = c.Id
		}
	}
	return ids
}

func (g *guest) running(t *testing.T, name string) (id string) {
	t.Helper()
	until(t, name+" to run", func() bool {
		if status := g.pod(t, name).Status; status.Reason != "" {
			t.Fatalf("%s: %s: %s", name, status.Reason, status.Message)
		}
		id = g.containers(t)[name]
		return id != ""
	})
	return id
}

const report = `
awk '/Cpus_allowed_list/ {print "cpus=" $2} /Mems_allowed_list/ {print "mems=" $2}' /proc/1/status
echo device=$DEVICES $(stat -c %t:%T /dev/gadget 2>/dev/null)
echo oom=$(cat /proc/1/oom_score_adj)
cd /sys/fs/cgroup
for file in cpu.max memory.max memory.swap.max memory.oom.group hugetlb.2MB.max; do read value <$file; echo $file=$value; done`

// expect compares what a container sees with want, and returns all that it sees.
func (g *guest) expect(t *testing.T, name string, want facts) facts {
	t.Helper()
	reply, err := g.runtime.ExecSync(t.Context(), &cri.ExecSyncRequest{ContainerId: g.running(t, name), Cmd: []string{"sh", "-c", report}, Timeout: 120})
	must(t, err)
	seen := facts{}
	for line := range strings.Lines(string(reply.Stdout)) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		seen[key] = value
	}
	for key, value := range want {
		if got, reported := seen[key]; got != value || !reported {
			t.Errorf("%s: %s is %q, want %q %s", name, key, got, value, reply.Stderr)
		}
	}
	return seen
}
