// Package machinetest makes the sysfs and procfs files of imaginary machines.
package machinetest

import (
	"cmp"
	"fmt"
	"io/fs"
	"strings"
	"testing/fstest"

	"k8s.io/utils/cpuset"

	"deckhand/cm/internal/machine"
)

// A Shape is a machine whose NUMA nodes are all alike. Zero counts mean one.
// CPUs are numbered as on x86: the first thread of every core, then the second.
type Shape struct {
	Nodes          int
	NodesPerSocket int
	Cores          int // in each node
	Threads        int // in each core
	CoresPerCache  int // zero: one cache for each node
	NodeGiB        int
	HugePages      int // of 2 MiB, in each node
	SwapGiB        int
}

// Files returns the machine's root folder.
func (s Shape) Files() fstest.MapFS {
	nodes, perSocket, cores, threads := max(s.Nodes, 1), max(s.NodesPerSocket, 1), max(s.Cores, 1), max(s.Threads, 1)
	perCache, kilobytes := cmp.Or(s.CoresPerCache, cores), max(s.NodeGiB, 1)<<20
	files := fstest.MapFS{}
	put := func(name, text string) { files[name] = &fstest.MapFile{Data: []byte(text + "\n")} }
	cpusOf := func(firstCore, count int) string {
		var ids []int
		for i := range count * threads {
			ids = append(ids, firstCore+i%count+i/count*nodes*cores)
		}
		return cpuset.New(ids...).String()
	}
	put("proc/meminfo", fmt.Sprintf("MemTotal: %d kB\nSwapTotal: %d kB", nodes*kilobytes, s.SwapGiB<<20))
	put("proc/sys/kernel/pid_max", "32768")
	put("proc/sys/kernel/threads-max", "100000")
	put("sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", fmt.Sprint(nodes*s.HugePages))
	put("sys/devices/system/cpu/online", cpusOf(0, nodes*cores))
	put("sys/devices/system/node/online", fmt.Sprintf("0-%d", nodes-1))
	for node := range nodes {
		dir := fmt.Sprintf("sys/devices/system/node/node%d/", node)
		put(dir+"cpulist", cpusOf(node*cores, cores))
		put(dir+"meminfo", fmt.Sprintf("Node %d MemTotal: %d kB", node, kilobytes))
		put(dir+"hugepages/hugepages-2048kB/nr_hugepages", fmt.Sprint(s.HugePages))
		distances := make([]string, nodes)
		for other := range distances {
			distances[other] = "32"
			if other/perSocket == node/perSocket {
				distances[other] = "12"
			}
		}
		distances[node] = "10"
		put(dir+"distance", strings.Join(distances, " "))
	}
	for id := range nodes * cores * threads {
		core, dir := id%(nodes*cores), fmt.Sprintf("sys/devices/system/cpu/cpu%d/", id)
		files[dir+"topology"] = &fstest.MapFile{Mode: fs.ModeDir} // Naming the folder spares MapFS a scan.
		put(dir+"topology/thread_siblings_list", cpusOf(core, 1))
		put(dir+"topology/physical_package_id", fmt.Sprint(core/cores/perSocket))
		put(dir+"cache/index3/shared_cpu_list", cpusOf(core-core%perCache, perCache))
	}
	return files
}

// Machine returns the machine as the agent would read it.
func (s Shape) Machine(t interface{ Fatal(...any) }) *machine.Machine {
	m, err := machine.Read(s.Files())
	if err != nil {
		t.Fatal(err)
	}
	return m
}
