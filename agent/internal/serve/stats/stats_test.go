package stats

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	api "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"deckhand/agent/internal/podstate"
	"deckhand/cm"
	"deckhand/internal/sleep"
	"deckhand/internal/usage"
	"deckhand/volumemanager"
)

// A node has cgroup v2 in a folder, and a runtime in which the container "hung" never answers.
type node struct {
	*Collector
	t       testing.TB
	dir     string
	pods    []*podstate.Snapshot
	calls   atomic.Int32
	machine cm.Machine
	classes []string
}

func newNode(t testing.TB) *node {
	n := &node{t: t, dir: t.TempDir(), machine: cm.Machine{Memory: 1 << 20}}
	started := make(chan struct{})
	close(started)
	n.Collector = New(Options{
		NodeName: "n", RootDir: n.dir, Proc: usage.Proc(n.dir + "/proc"), Pressure: true, Started: started, Resources: n, Runtime: n,
		Pods: func() []*podstate.Snapshot { return append([]*podstate.Snapshot(nil), n.pods...) },
		Volumes: func(context.Context) map[types.UID][]volumemanager.VolumeStats {
			writeFileSystems := func(name string, ephemeral bool) volumemanager.VolumeStats {
				return volumemanager.VolumeStats{Ephemeral: ephemeral, VolumeStats: api.VolumeStats{Name: name, FsStats: api.FsStats{UsedBytes: new(uint64(20))}}}
			}
			return map[types.UID][]volumemanager.VolumeStats{"a": {writeFileSystems("scratch", true), writeFileSystems("claim", false)}}
		},
	})
	n.cgroup("/", time.Hour)
	return n
}

func (n *node) cgroup(path string, used time.Duration) {
	for name, text := range map[string]string{
		"cpu.stat": fmt.Sprintln("usage_usec", used.Microseconds()), "memory.current": "1000", "memory.stat": "inactive_file 300\n",
		"memory.max": "4096", "cpu.pressure": "some avg10=1.00 total=2000000\n", "io.stat": "8:0 rbytes=512\n",
	} {
		dir := n.CgroupDir("", path)
		if err := errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600)); err != nil {
			n.t.Fatal(err)
		}
	}
}

// run adds a pod with one container; both have the given id.
func (n *node) run(name, id string) {
	now := time.Now()
	n.pods = append(n.pods, &podstate.Snapshot{
		Pod:       &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, UID: types.UID(id)}},
		SandboxID: "sandbox-" + id, CgroupParent: "/pod-" + id, Observed: podstate.Observation{
			Sandboxes: []podstate.Sandbox{{Ready: true, CreatedAt: now}},
			Instances: []podstate.Instance{{ID: id, Name: "c", State: podstate.Running, CreatedAt: now, StartedAt: now, Image: "odd\"\\\n\xff"}},
		},
	})
}

func (n *node) get(path string) string {
	reply, request := httptest.NewRecorder(), httptest.NewRequestWithContext(n.t.Context(), http.MethodGet, path, nil)
	n.Handlers()[request.URL.Path].ServeHTTP(reply, request)
	return reply.Body.String()
}

func (n *node) summary() (s api.Summary) {
	if text := n.get("/stats/summary"); json.Unmarshal([]byte(text), &s) != nil {
		n.t.Fatal(text)
	}
	return s
}

func (n *node) CgroupDir(_, path string) string           { return filepath.Join(n.dir, "cgroup", path) }
func (*node) CgroupV2() bool                              { return true }
func (n *node) Machine() *cm.Machine                      { return &n.machine }
func (*node) PodsCgroup() string                          { return "" }
func (n *node) QOSCgroups() []string                      { return n.classes }
func (*node) ContainerCgroup(p *v1.Pod, id string) string { return "/pod-" + string(p.UID) + "/" + id }

func (n *node) ContainerStats(_ context.Context, r *cri.ContainerStatsRequest, _ ...grpc.CallOption) (*cri.ContainerStatsResponse, error) {
	if r.GetContainerId() == "hung" {
		n.calls.Add(1)
		<-n.t.Context().Done()
		return nil, context.Canceled
	}
	return &cri.ContainerStatsResponse{Stats: &cri.ContainerStats{
		Attributes:    &cri.ContainerAttributes{Id: r.GetContainerId()},
		Cpu:           &cri.CpuUsage{Timestamp: time.Now().UnixNano(), UsageCoreNanoSeconds: &cri.UInt64Value{Value: 5e9}},
		Memory:        &cri.MemoryUsage{WorkingSetBytes: &cri.UInt64Value{Value: 555}},
		WritableLayer: &cri.FilesystemUsage{UsedBytes: &cri.UInt64Value{Value: 300}},
	}}, nil
}

func (n *node) ListContainerStats(ctx context.Context, _ *cri.ListContainerStatsRequest, _ ...grpc.CallOption) (*cri.ListContainerStatsResponse, error) {
	list := &cri.ListContainerStatsResponse{}
	for _, p := range n.pods {
		one, _ := n.ContainerStats(ctx, &cri.ContainerStatsRequest{ContainerId: string(p.Pod.UID)})
		list.Stats = append(list.Stats, one.GetStats())
	}
	return list, nil
}

func (*node) PodSandboxStats(context.Context, *cri.PodSandboxStatsRequest, ...grpc.CallOption) (*cri.PodSandboxStatsResponse, error) {
	return &cri.PodSandboxStatsResponse{Stats: &cri.PodSandboxStats{Linux: &cri.LinuxPodSandboxStats{Network: &cri.NetworkUsage{
		DefaultInterface: &cri.NetworkInterfaceUsage{Name: "eth0", RxBytes: &cri.UInt64Value{Value: 42}},
	}}}}, nil
}

func (*node) ImageFsInfo(context.Context, *cri.ImageFsInfoRequest, ...grpc.CallOption) (*cri.ImageFsInfoResponse, error) {
	return nil, errors.ErrUnsupported
}

func TestARateIsTakenOverAtLeastFiveSeconds(t *testing.T) {
	created := time.Unix(1000, 0)
	var r cpuRate
	for _, step := range []struct {
		name         string
		at, used     time.Duration
		wantedMillis uint64
	}{
		{"the first is the mean of its life", 10, 5, 500},
		{"a close one does not start from the first", 12, 6, 500},
		{"a later one does", 20, 15, 1000},
		{"and so does one just after that", 22, 17, 1000},
		{"an idle stretch", 30, 15, 0},
		{"a counter that began anew", 30, 3, 100},
	} {
		if got := r.add(created, sample{created.Add(step.at * time.Second), step.used * time.Second}); got == nil || *got != step.wantedMillis*1e6 {
			t.Errorf("%s: %d nanocores, want %d millicores", step.name, ptr.Deref(got, 1), step.wantedMillis)
		}
	}
}

func TestRateIsOfTheLastThirtySecondsHoweverRarelyItIsAskedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t)
		n.run("p", "a")
		n.cgroup("/pod-a/a", time.Second)
		busyFrom := time.Now().Add(time.Hour + time.Millisecond) // Just ahead of each reading.
		time.Sleep(time.Hour)
		busy, idle := context.WithCancel(t.Context())
		defer idle()
		go func() {
			for sleep.For(busy, 500*time.Millisecond) {
				n.cgroup("/pod-a/a", 2*time.Second+time.Since(busyFrom))
			}
		}()
		time.Sleep(750 * time.Millisecond)
		expect := func(when string, wait time.Duration) {
			t.Helper()
			began := time.Now()
			if got := *n.summary().Pods[0].Containers[0].CPU.UsageNanoCores; got != 1e9 || time.Since(began) != wait {
				t.Errorf("%s: %d nanocores after %v, want a whole core after %v", when, got, time.Since(began), wait)
			}
		}
		expect("after an idle hour", minRateWindow)
		time.Sleep(time.Minute)
		expect("a minute later", 0)
		idle()
		time.Sleep(sampleFor + samplePeriod)
		n.mu.Lock()
		defer n.mu.Unlock()
		if n.sampler != nil {
			t.Error("it samples although nobody asks")
		}
	})
}

func TestProcessesAndPacketsOfAChildCgroupCount(t *testing.T) {
	n := newNode(t)
	n.run("p", "a")
	n.cgroup("/pod-a/a", time.Second)
	for name, text := range map[string]string{
		"cgroup/pod-a/a/cgroup.procs": "", "cgroup/pod-a/a/container/cgroup.procs": "7\n8\n",
		"proc/7/net/dev": "eth0: 100 9 0 0 0 0 0 0 200 5 0 0 0 0 0 0\n",
	} {
		path := filepath.Join(n.dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	body := n.get("/metrics/cadvisor")
	for _, want := range []string{`container_processes\{container="c".*\} 2 `, `container_network_receive_packets_total\{.*pod="p".*\} 9 `} {
		if !regexp.MustCompile(want).MatchString(body) {
			t.Errorf("no line matches %s in\n%s", want, body)
		}
	}
}

func TestASummaryFromCgroups(t *testing.T) {
	n := newNode(t)
	n.run("p", "a")
	n.cgroup("/pod-a", 3*time.Second)
	n.cgroup("/pod-a/a", 2*time.Second)
	s := n.summary()
	p, c := s.Pods[0], s.Pods[0].Containers[0]
	got := fmt.Sprint(*s.Node.Memory.AvailableBytes, *p.CPU.UsageCoreNanoSeconds, *c.CPU.UsageCoreNanoSeconds, c.CPU.PSI.Some.Total,
		*c.Memory.WorkingSetBytes, *c.Memory.AvailableBytes, *c.Rootfs.UsedBytes, *p.EphemeralStorage.UsedBytes, len(p.VolumeStats))
	if want := "1047876 3000000000 2000000000 2000000 700 3396 300 320 2"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestIdleCgroupIsCachedUntilItChanges(t *testing.T) {
	write := func(n *node, file, text string) {
		if err := os.WriteFile(filepath.Join(n.CgroupDir("", "/pod-a/a"), file), []byte(text), 0o600); err != nil {
			n.t.Fatal(err)
		}
	}
	for _, tc := range []struct {
		name       string
		change     func(*node)
		workingSet uint64
	}{
		{"asleep", func(*node) { time.Sleep(idleCacheTTL - 2*minRateWindow) }, 700},
		{"a minute has passed", func(*node) { time.Sleep(idleCacheTTL) }, 900},
		{"it has run", func(n *node) { write(n, "cpu.stat", "usage_usec 2000001") }, 900},
		{"it has lost memory", func(n *node) { write(n, "memory.current", "600") }, 500},
		{"its pod has changed", func(n *node) { n.pods[0].Pod = n.pods[0].Pod.DeepCopy() }, 900},
	} {
		t.Run(tc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				n := newNode(t)
				n.run("p", "a")
				n.cgroup("/pod-a/a", 2*time.Second)
				n.summary()
				write(n, "memory.stat", "inactive_file 100\n")
				tc.change(n)
				if got := *n.summary().Pods[0].Containers[0].Memory.WorkingSetBytes; got != tc.workingSet {
					t.Errorf("working set %d, want %d", got, tc.workingSet)
				}
			})
		})
	}
}

func TestAContainerIsReadAgainOnceItsPodHasRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t)
		n.run("p", "a")
		process := func(pid, received int) {
			network := filepath.Join(n.dir, fmt.Sprint("proc/", pid, "/net"))
			if err := errors.Join(os.WriteFile(n.CgroupDir("", "/pod-a/a/cgroup.procs"), fmt.Append(nil, pid), 0o600), os.MkdirAll(network, 0o700),
				os.WriteFile(network+"/dev", fmt.Append(nil, "eth0: ", received, strings.Repeat(" 0", 15)), 0o600)); err != nil {
				t.Fatal(err)
			}
		}
		expect := func(when string, used time.Duration, received uint64) {
			t.Helper()
			p := n.summary().Pods[0]
			if got := *p.Containers[0].CPU.UsageCoreNanoSeconds; got != unsigned(used.Nanoseconds()) || *p.Network.RxBytes != received {
				t.Errorf("%s: %d ns and %d bytes, want %v and %d", when, got, *p.Network.RxBytes, used, received)
			}
		}
		n.cgroup("/pod-a", time.Second)
		n.cgroup("/pod-a/a", time.Second)
		process(7, 100)
		expect("at first", time.Second, 100)

		n.cgroup("/pod-a/a", 2*time.Second) // No kernel would leave the pod's time as it is. It shows what is read.
		process(7, 200)
		process(8, 300)
		expect("while the pod is idle", time.Second, 200)

		n.cgroup("/pod-a", 2*time.Second)
		expect("once the pod has run", 2*time.Second, 300)
	})
}

func TestRuntimeStatsReplaceAMissingOrUnusedCgroup(t *testing.T) {
	n := newNode(t)
	n.run("gvisor", "a")
	n.cgroup("/pod-a/a", 0)
	n.run("kata", "b")
	pods := n.summary().Pods
	for _, p := range pods {
		if got := fmt.Sprint(*p.Containers[0].Memory.WorkingSetBytes, *p.Memory.WorkingSetBytes, *p.Network.RxBytes); got != "555 555 42" {
			t.Errorf("%s: container, pod and network have %s", p.PodRef.Name, got)
		}
	}
	if len(pods) != 2 {
		t.Errorf("%d pods, want 2", len(pods))
	}
}

func TestHungContainerLosesOnlyItsOwnStats(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t)
		n.run("fine", "a")
		n.run("sick", "hung")
		n.summary()
		began := time.Now()
		pods := n.summary().Pods
		if took := time.Since(began); took != 0 || n.calls.Load() != 2 {
			t.Errorf("a second request took %v, after %d hung calls; want no wait, one call and one list", took, n.calls.Load())
		}
		if *pods[0].Containers[0].Rootfs.UsedBytes != 300 || len(pods[1].Containers) != 0 {
			t.Errorf("pods: %+v", pods)
		}
	})
}

func TestMetricsParseAndDropDeletedPods(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t)
		n.run("p", "old")
		time.Sleep(time.Second)
		n.run("p", "new")
		n.cgroup("/pod-new/new", 2*time.Second)
		for _, path := range []string{"/metrics/resource", "/metrics/cadvisor"} {
			parser := expfmt.NewTextParser(model.LegacyValidation)
			families, err := parser.TextToMetricFamilies(strings.NewReader(n.get(path)))
			if err != nil {
				t.Fatalf("%s: %v", path, err)
			}
			var used []float64
			for _, m := range families["container_cpu_usage_seconds_total"].GetMetric() {
				if m.GetLabel()[0].GetValue() == "c" && m.GetTimestampMs() == time.Now().UnixMilli() {
					used = append(used, m.GetCounter().GetValue())
				}
			}
			if fmt.Sprint(used) != "[2]" {
				t.Errorf("%s: containers used %v s, want only the newer namesake's 2", path, used)
			}
		}
		if text := n.get("/metrics/cadvisor"); !strings.Contains(text, `image="odd\"\\\n?"`) {
			t.Errorf("the image is not escaped in\n%s", text)
		}
		n.pods = nil
		if text := n.get("/metrics/cadvisor"); strings.Contains(text, `namespace="ns"`) || len(n.entries) != 1 {
			t.Errorf("after the pods' end, %d entries are kept, and the page is\n%s", len(n.entries), text)
		}
	})
}

func BenchmarkAScrapeOfAHundredPods(b *testing.B) {
	n := newNode(b)
	for i := range 100 {
		id := fmt.Sprint(i)
		n.run(id, id)
		n.cgroup("/pod-"+id, time.Second)
		n.cgroup("/pod-"+id+"/"+id, time.Second)
	}
	for path := range n.Handlers() {
		b.Run(filepath.Base(path), func(b *testing.B) {
			for b.Loop() {
				n.get(path)
			}
		})
	}
}

func TestHugePagesAreNotAvailableMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t)
		if err := json.Unmarshal([]byte(`{"hugePages": [{"bytes": 100}, {"bytes": 20}]}`), &n.machine); err != nil {
			t.Fatal(err)
		}
		with := *n.summary().Node.Memory.AvailableBytes
		n.options.WithoutHugePages = true
		for range 2 { // The second summary comes from the same sample.
			if without := *n.summary().Node.Memory.AvailableBytes; without != with-120 {
				t.Errorf("%d bytes are available with huge pages, and %d without", with, without)
			}
		}
	})
}

func TestTheRuntimeTheClassesDescriptorsAndSwapLimitsAreServed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t)
		n.options.RuntimeCgroup, n.classes = "/containerd", []string{"/burstable"}
		n.run("p", "a")
		for _, path := range []string{"/containerd", "/burstable", "/pod-a", "/pod-a/a"} {
			n.cgroup(path, time.Second)
		}
		cgroup, descriptors := n.CgroupDir("", "/pod-a/a"), filepath.Join(n.dir, "proc/7/fd")
		if err := errors.Join(os.WriteFile(cgroup+"/cgroup.procs", []byte("7\n8\n"), 0o600), os.WriteFile(cgroup+"/memory.swap.max", []byte("512\n"), 0o600),
			os.MkdirAll(descriptors, 0o700), os.Symlink("/dev/null", descriptors+"/0"), os.Symlink("socket:[1]", descriptors+"/3")); err != nil {
			t.Fatal(err)
		}
		expect := func(patterns ...string) {
			t.Helper()
			page := n.get("/metrics/cadvisor")
			for _, pattern := range patterns {
				if !regexp.MustCompile("(?m)^" + pattern + `\b`).MatchString(page) {
					t.Errorf("no line matches %s", pattern)
				}
			}
		}
		expect(`container_memory_usage_bytes{.*id="/containerd".*} 1000`, `container_memory_usage_bytes{.*id="/burstable".*} 1000`,
			`container_file_descriptors{container="c".*} 2`, `container_sockets{container="c".*} 1`, `container_spec_memory_swap_limit_bytes{container="c".*} 512`)

		if err := os.Symlink("socket:[2]", descriptors+"/4"); err != nil {
			t.Fatal(err)
		}
		n.cgroup("/pod-a/a", 2*time.Second)
		expect(`container_sockets{container="c".*} 1`)
		time.Sleep(idleCacheTTL)
		expect(`container_sockets{container="c".*} 2`)

		if system := n.summary().Node.SystemContainers; len(system) != 1 || system[0].Name != api.SystemContainerRuntime {
			t.Errorf("the system containers are %+v", system)
		}
	})
}
