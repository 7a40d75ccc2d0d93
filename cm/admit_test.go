package cm

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/sets"

	"deckhand/cm/internal/device"
	"deckhand/cm/internal/ledger"
	"deckhand/cm/internal/machine/machinetest"
)

const (
	static  = `cpuManagerPolicy: static, reservedSystemCPUs: "0"`
	aligned = static + `, memoryManagerPolicy: Static, topologyManagerPolicy: single-numa-node`
)

func TestAllocatable(t *testing.T) {
	n := newShapedNode(t, machinetest.Shape{Nodes: 2, Cores: 4, HugePages: 10})
	m, err := n.newManager(`kubeReserved: {cpu: 300m, memory: 100Mi}, systemReserved: {cpu: 200m, pid: "68"}, podsPerCore: 2,
		evictionHard: {memory.available: 25%, nodefs.available: 100%}, enforceNodeAllocatable: [pods]`)
	must(t, err)
	got, disk := m.Allocatable(), m.Capacity()[v1.ResourceEphemeralStorage]
	for name, want := range map[v1.ResourceName]string{"cpu": "7500m", "memory": "1396Mi", "pods": "16", "hugepages-2Mi": "40Mi", "ephemeral-storage": disk.String()} {
		if amount := got[name]; amount.String() != want {
			t.Errorf("%s: got %s, want %s", name, &amount, want)
		}
	}
	if limits := m.cgroups.rootLimits(); limits.Memory != 1948<<20 || limits.CPUShares != 7680 || limits.PIDs != 32700 {
		t.Errorf("the pods' cgroup gets %+v", limits)
	}
}

func TestSettingsThatDoNotSuitTheMachineAreNamed(t *testing.T) {
	for config, want := range map[string]string{
		`cpuManagerPolicy: static`:                                       "set reservedSystemCPUs",
		`reservedSystemCPUs: "7-9"`:                                      "8-9 is not among the online CPUs",
		`kubeReserved: {memory: 3Gi}`:                                    "withhold 3Gi of memory",
		`memoryManagerPolicy: Static, kubeReserved: {memory: 1Mi}`:       "memory adds up to 0",
		`memoryManagerPolicy: Static, reservedMemory: [{numaNode: 2}]`:   "no NUMA node 2",
		`memoryManagerPolicy: static`:                                    "use None or Static",
		aligned + `, cpuManagerPolicyOptions: {align-by-socket: "true"}`: "contradicts",
	} {
		if _, err := newShapedNode(t, machinetest.Shape{Nodes: 2, Cores: 4}).newManager(config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", config, err, want)
		}
	}
	if _, err := newShapedNode(t, machinetest.Shape{SwapGiB: 1}).newManager(""); err == nil || !strings.Contains(err.Error(), "failSwapOn") {
		t.Errorf("with swap: %v", err)
	}
}

func TestRejectionsLeaveNoTrace(t *testing.T) {
	node := &v1.Node{Status: v1.NodeStatus{Allocatable: v1.ResourceList{"example.com/dongle": resource.MustParse("1"), "kubernetes.io/batch-cpu": resource.MustParse("1000")}}}
	for _, tc := range []struct{ config, spec, want string }{
		{"", requesting("cpu: 8"), "<nil>"},
		{"", requesting("cpu: 9, memory: 3Gi"), "OutOfcpu"},
		{"", requesting("memory: 9E"), "OutOfmemory"},
		{"", limited("hugepages-2Mi: 2Mi"), "OutOfhugepages-2Mi"},
		{"maxPods: 0", requesting("cpu: 9"), "OutOfpods"},
		{"", limited("example.com/dongle: 1"), "<nil>"},
		{"", limited("example.com/dongle: 2"), "OutOfexample.com/dongle"},
		{"", limited("kubernetes.io/batch-cpu: 1000"), "<nil>"},
		{"", limited("kubernetes.io/batch-cpu: 1001"), "OutOfkubernetes.io/batch-cpu"},
		{"", limited("kubernetes.io/absent: 1"), "OutOfkubernetes.io/absent"},
		{"", "containers: [" + strings.Repeat("{name: c},", maxContainers+1) + "]", "UnexpectedAdmissionError"},
		{"", limited("example.com/of-the-cluster: 2"), "<nil>"},
		{static, limited("cpu: 8, memory: 1Mi"), "UnexpectedAdmissionError"},
		{static, limited("cpu: 1, memory: 3Gi"), "OutOfmemory"},
		{aligned, limited("cpu: 5, memory: 1Mi"), "TopologyAffinityError"},
		{aligned, limited("cpu: 1, memory: 1500Mi"), "TopologyAffinityError"},
		{static + `, cpuManagerPolicyOptions: {full-pcpus-only: "true"}`, limited("cpu: 8, memory: 1Mi"), "SMTAlignmentError"},
	} {
		n, pod := newNode(t, tc.config), newPod(t, "p", tc.spec)
		_, dry := n.Fit(pod, node)
		if len(n.Overview().Pods) > 0 {
			t.Errorf("%s: the dry run left a trace", tc.spec)
		}
		err := n.Admit(pod, node)
		if reason(err) != tc.want || reason(dry) != tc.want {
			t.Errorf("%s: got %s, and %s in a dry run; want %s", tc.spec, reason(err), reason(dry), tc.want)
		}
		if o := n.Overview(); err != nil && (len(o.Pods) > 0 || len(o.SharedCPUs) < 8) {
			t.Errorf("%s: the rejection left %+v", tc.spec, o)
		}
	}
}

func TestRejectionSaysWhatWouldFit(t *testing.T) {
	n := newNode(t, aligned)
	n.startPlugin("example.com/gpu", nil, "0-a")
	err := n.Admit(newPod(t, "p", limited("cpu: 4, memory: 64Mi, example.com/gpu: 1")), nil)
	want := `container "c" does not fit: its resources cannot be aligned on NUMA nodes as the single-numa-node policy requires: ` +
		`asked for cpu 4, memory 64Mi, example.com/gpu 1; ` +
		`free on NUMA node 0: cpu 3, memory 1Gi, example.com/gpu 1; node 1: cpu 4, memory 1Gi, example.com/gpu 0; ` +
		`what would fit is cpu 3, memory 64Mi, example.com/gpu 1, on node 0`
	if fmt.Sprint(err) != want {
		t.Errorf("got  %v\nwant %s", err, want)
	}
}

func TestVictims(t *testing.T) {
	const critical = "priority: 2000000000, "
	n := newNode(t, "maxPods: 6")
	n.run("system", critical+requesting("cpu: 1"))
	n.run("guaranteed", limited("cpu: 3, memory: 1Mi"))
	n.run("big", requesting("cpu: 3"))
	n.run("small", requesting("cpu: 1"))
	n.run("idle", requesting(""))
	expect := func(spec string, want ...string) {
		t.Helper()
		var got []string
		for _, victim := range n.Victims(newPod(t, "new", spec), nil) {
			got = append(got, victim.Name)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %q, want %q", spec, got, want)
		}
	}
	expect(requesting("cpu: 1"))
	expect(critical + requesting("cpu: 0"))
	expect(critical+requesting("cpu: 1"), "small")
	expect(critical+requesting("cpu: 2"), "big")
	expect(critical+requesting("cpu: 4"), "big", "small")
	expect(critical+requesting("cpu: 5"), "guaranteed", "big")
	expect(critical + requesting("cpu: 8"))
	expect("priority: 2000001000, "+requesting("cpu: 8"), "guaranteed", "big", "system", "small")
	n.run("last", requesting(""))
	expect(critical+requesting(""), "idle")
}

// BenchmarkAdmit admits and releases a pod with CPUs, memory and three kinds of
// device. Each NUMA node has 32 CPUs, 64 GiB and four devices of each kind.
//
// On the empty machine the pod fits one node. On the fragmented one, other pods
// hold a random part of each node's CPUs and devices, and the pod asks for a
// quarter of the machine: no preferred set exists, so the search goes through
// the widths, comparing distances.
func BenchmarkAdmit(b *testing.B) {
	kinds := []string{"example.com/gpu", "example.com/nic", "example.com/fpga"}
	for _, nodes := range []int{2, 8, 16, 34, 64} {
		for _, state := range []string{"empty", "fragmented"} {
			b.Run(fmt.Sprintf("nodes=%d/%s", nodes, state), func(b *testing.B) {
				n := newShapedNode(b, machinetest.Shape{Nodes: nodes, NodesPerSocket: 2, Cores: 16, Threads: 2, NodeGiB: 64})
				n.restart(static + `, maxPods: 500, memoryManagerPolicy: Static, topologyManagerPolicy: best-effort,
					topologyManagerPolicyOptions: {prefer-closest-numa-nodes: "true"}`)
				var ids []string
				for i := range nodes * 4 {
					ids = append(ids, fmt.Sprintf("%d-%d", i/4, i%4))
				}
				for _, kind := range kinds {
					n.startPlugin(kind, nil, ids...)
				}
				scale := 1
				if state == "fragmented" {
					fragment(n, kinds)
					scale = nodes
				}
				limits := fmt.Sprintf("cpu: %d, memory: %dGi", 8*scale, 16*scale)
				for _, kind := range kinds {
					limits += fmt.Sprintf(", %s: %d", kind, scale)
				}
				pod := newPod(b, "p", limited(limits))
				b.ReportAllocs()
				for b.Loop() {
					must(b, n.Admit(pod, nil))
					must(b, n.Release(b.Context(), pod.UID))
				}
			})
		}
	}
}

// fragment gives each NUMA node a pod that holds some of its CPUs and devices.
func fragment(n *testNode, kinds []string) {
	random := rand.New(rand.NewPCG(1, 1))
	for _, node := range n.Machine().Nodes {
		g := Assignment{Container: "c", Devices: map[v1.ResourceName]ledger.Devices{}}
		for _, c := range n.Machine().CPUs {
			if c.Node == node.ID && c.ID != 0 && random.IntN(2) == 0 {
				g.CPUs = append(g.CPUs, c.ID)
			}
		}
		for _, kind := range kinds {
			d := ledger.Devices{Final: true}
			for i := range 1 + random.IntN(3) {
				d.Units = append(d.Units, device.Device{ID: fmt.Sprintf("%d-%d", node.ID, i), Nodes: []int{node.ID}})
			}
			g.Devices[v1.ResourceName(kind)] = d
		}
		pod := newPod(n.t, fmt.Sprint("holder", node.ID), requesting(fmt.Sprint("cpu: ", len(g.CPUs))))
		must(n.t, n.Admit(pod, nil))
		n.store.with(func(st *state) { st.ledger.Put(pod.UID, ledger.Assignments{g}) })
	}
}

func TestExclusiveNamesOnlyWhatThePoliciesAssign(t *testing.T) {
	for _, tc := range []struct{ config, limits, want string }{
		{"", "cpu: 1, memory: 1Mi", "[]"},
		{"", "cpu: 1, memory: 1Mi, example.com/gpu: 1, example.com/of-the-cluster: 1", "[example.com/gpu]"},
		{static, "cpu: 500m, memory: 1Mi", "[]"},
		{static, "cpu: 1, memory: 1Mi", "[cpu]"},
		{aligned, "cpu: 1, memory: 1Mi", "[cpu memory]"},
	} {
		n := newNode(t, tc.config)
		n.startPlugin("example.com/gpu", nil, "0-a")
		if got := fmt.Sprint(sets.List(n.Exclusive(newPod(t, "p", limited(tc.limits))))); got != tc.want {
			t.Errorf("%s under %q: got %s, want %s", tc.limits, tc.config, got, tc.want)
		}
	}
}
