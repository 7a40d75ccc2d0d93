package machine_test

import (
	"maps"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/google/go-cmp/cmp"

	"deckhand/cm/internal/machine"
	"deckhand/cm/internal/machine/machinetest"
)

func TestRead(t *testing.T) {
	pool := []machine.HugePool{{PageSize: 2 << 20, Bytes: 6 << 20}}
	want := &machine.Machine{
		CPUs: []machine.CPU{{ID: 0}, {ID: 1, Core: 1, Cache: 1, Node: 1, Socket: 1}, {ID: 2}, {ID: 3, Core: 1, Cache: 1, Node: 1, Socket: 1}},
		Nodes: []machine.Node{
			{ID: 0, Memory: 1 << 30, HugePages: pool, Distances: []int{10, 32}},
			{ID: 1, Memory: 1 << 30, HugePages: pool, Distances: []int{32, 10}}},
		Memory: 2 << 30, Swap: 1 << 30, MaxPIDs: 32768, HugePages: []machine.HugePool{{PageSize: 2 << 20, Bytes: 12 << 20}},
	}
	got := machinetest.Shape{Nodes: 2, Threads: 2, HugePages: 3, SwapGiB: 1}.Machine(t)
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
	if pool := got.HugePages[0]; pool.Resource() != "hugepages-2Mi" || pool.KernelName() != "2MB" {
		t.Errorf("the pool is called %s and %s", pool.Resource(), pool.KernelName())
	}
}

func TestKernelWithoutNUMAOrTopologyIsOneNode(t *testing.T) {
	files := machinetest.Shape{Cores: 2}.Files()
	maps.DeleteFunc(files, func(name string, _ *fstest.MapFile) bool {
		return strings.Contains(name, "/node/") || strings.Contains(name, "/cpu/cpu") || strings.Contains(name, "hugepages")
	})
	m, err := machine.Read(files)
	if err != nil {
		t.Fatal(err)
	}
	if len(m.Nodes) != 1 || m.Nodes[0].Memory != 1<<30 || len(m.CPUs) != 2 || m.CPUs[1].Core != 1 {
		t.Errorf("got %+v", m)
	}
}

func TestBadFileIsNamed(t *testing.T) {
	for _, name := range []string{"proc/meminfo", "sys/devices/system/cpu/online", "sys/devices/system/node/node0/distance"} {
		files := machinetest.Shape{}.Files()
		files[name] = &fstest.MapFile{Data: []byte("junk")}
		if _, err := machine.Read(files); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("with junk in %s: %v", name, err)
		}
	}
}
