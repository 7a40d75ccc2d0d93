package stats

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"deckhand/agent/internal/podstate"
	"deckhand/internal/diskusage"
	"deckhand/internal/usage"
)

// sandboxImage is the image label of a pod's network series. Dashboards filter on
// a non-empty image, and CRI does not report a sandbox's.
const sandboxImage = "sandbox"

// A cadvisorSubject is a cgroup with everything that /metrics/cadvisor shows of it.
type cadvisorSubject struct {
	subject
	details
	started     time.Time
	processes   uint64
	descriptors *usage.Descriptors // nil unless they were counted
}

// serveCadvisor gives the series of the root, of all pods, of the QoS classes, of the agent, of the
// runtime, and of each pod and container.
func (c *Collector) serveCadvisor(w http.ResponseWriter, request *http.Request) {
	ctx := request.Context()
	r := c.read(ctx, true)
	var all []*cadvisorSubject
	system := []*cgroupStats{r.node, r.allPods, r.agent, r.runtime}
	booted, _ := c.booted()
	for _, path := range c.options.Resources.QOSCgroups() {
		class, _ := c.readCgroup(c.entry(path), path, nil, nil, booted, true) // It is nil until a pod of that class has run.
		system = append(system, class)
	}
	for _, g := range system {
		// The agent and the runtime may share a cgroup.
		if g != nil && !slices.ContainsFunc(all, func(d *cadvisorSubject) bool { return d.cgroup == g.cgroup }) {
			all = append(all, newCadvisorSubject(g, cadvisorLabels(g.cgroup, nil, "", "", "")))
		}
	}
	for _, p := range r.pods {
		all = append(all, newCadvisorSubject(p.cgroupStats, cadvisorLabels(p.CgroupParent, p, "", "", "")))
		for _, ct := range p.containers {
			spec, _ := podstate.ContainerNamed(p.Pod, ct.Name)
			image := ct.Image
			if image == "" && spec.Container != nil {
				image = spec.Image
			}
			d := newCadvisorSubject(ct.cgroupStats, cadvisorLabels(cmp.Or(ct.cgroup, p.CgroupParent+"/"+ct.ID), p, ct.Name, image, ct.ID))
			d.started = ct.StartedAt
			d.processes, d.descriptors = ct.processCount(), c.descriptorsOf(ct)
			// Runtimes differ in how they turn shares into a weight.
			d.limits.CPUShares = cmp.Or(unsigned(ct.Resources.GetCpuShares()), d.limits.CPUShares)
			all = append(all, d)
		}
	}
	serveMetrics(w, request, func(p *metricWriter) {
		writeCPU(p, all)
		writeMemory(p, all)
		writeDescriptors(p, all)
		c.writePressure(p, all)
		c.writeDisks(ctx, p, all)
		c.writeNetworks(ctx, p, r)
		writeSpecs(p, all)
		c.writeMachine(p)
		p.single("container_scrape_error", "1 if the node's stats could not be read.", failed(r.err))
	})
}

func cadvisorLabels(cgroup string, p *pod, container, image, id string) labels {
	var namespace, name string
	if p != nil {
		namespace, name = p.Pod.Namespace, p.Pod.Name
	}
	return labels{}.with("container", container, "id", cgroup, "image", image, "name", id, "namespace", namespace, "pod", name)
}

func newCadvisorSubject(g *cgroupStats, l labels) *cadvisorSubject {
	d := &cadvisorSubject{subject: subject{l, g}, started: g.created}
	if g.cached != nil {
		d.details = g.cached.details()
	}
	return d
}

// writeFamily writes a family with one series for each subject.
func writeFamily[N uint64 | float64](p *metricWriter, all []*cadvisorSubject, name, help string, value func(*cadvisorSubject) N) {
	p.family(name, help)
	for _, d := range all {
		p.sample(d.labels, float64(value(d)), d.at)
	}
}

func withQuota(all []*cadvisorSubject) (some []*cadvisorSubject) {
	for _, d := range all {
		if d.limits.CPUQuota > 0 {
			some = append(some, d)
		}
	}
	return some
}

func writeCPU(p *metricWriter, all []*cadvisorSubject) {
	p.family("container_cpu_usage_seconds_total", "CPU time used.")
	for _, d := range all {
		p.sample(d.labels.with("cpu", "total"), d.cpu.Total.Seconds(), d.at)
	}
	writeFamily(p, all, "container_cpu_user_seconds_total", "CPU time used outside the kernel.", func(d *cadvisorSubject) float64 { return d.cpu.User.Seconds() })
	writeFamily(p, all, "container_cpu_system_seconds_total", "CPU time used in the kernel.", func(d *cadvisorSubject) float64 { return d.cpu.System.Seconds() })
	limited := withQuota(all)
	writeFamily(p, limited, "container_cpu_cfs_periods_total", "Quota periods in which it ran.", func(d *cadvisorSubject) uint64 { return d.cpu.Periods })
	writeFamily(p, limited, "container_cpu_cfs_throttled_periods_total", "Periods in which it spent its quota.", func(d *cadvisorSubject) uint64 { return d.cpu.ThrottledPeriods })
	writeFamily(p, limited, "container_cpu_cfs_throttled_seconds_total", "Time for which its quota held it back.", func(d *cadvisorSubject) float64 { return d.cpu.Throttled.Seconds() })
	writeFamily(p, all, "container_processes", "Processes in a container.", func(d *cadvisorSubject) uint64 { return d.processes })
	writeFamily(p, all, "container_threads", "Threads.", func(d *cadvisorSubject) uint64 { return d.tasks })
	writeFamily(p, all, "container_threads_max", "Limit on threads; 0 for none.", func(d *cadvisorSubject) uint64 { return d.limits.Tasks })
	writeFamily(p, all, "container_last_seen", "When it was last read, in Unix time.", func(d *cadvisorSubject) uint64 { return unsigned(d.at.Unix()) })
}

func writeMemory(p *metricWriter, all []*cadvisorSubject) {
	writeFamily(p, all, "container_memory_usage_bytes", "Memory in use, with all file pages.", func(d *cadvisorSubject) uint64 { return d.memory.Usage })
	writeFamily(p, all, "container_memory_working_set_bytes", "Memory in use, less inactive file pages.", func(d *cadvisorSubject) uint64 { return d.memory.WorkingSet })
	writeFamily(p, all, "container_memory_rss", "Bytes of anonymous memory.", func(d *cadvisorSubject) uint64 { return d.memory.RSS })
	writeFamily(p, all, "container_memory_cache", "Bytes of file pages.", func(d *cadvisorSubject) uint64 { return d.memory.Cache })
	writeFamily(p, all, "container_memory_swap", "Bytes of swap in use.", func(d *cadvisorSubject) uint64 { return d.memory.Swap })
	writeFamily(p, all, "container_memory_mapped_file", "Bytes of mapped files.", func(d *cadvisorSubject) uint64 { return d.memory.Mapped })
	writeFamily(p, all, "container_memory_total_active_file_bytes", "Active file pages.", func(d *cadvisorSubject) uint64 { return d.memory.ActiveFile })
	writeFamily(p, all, "container_memory_total_inactive_file_bytes", "Inactive file pages.", func(d *cadvisorSubject) uint64 { return d.memory.InactiveFile })
	writeFamily(p, all, "container_memory_max_usage_bytes", "The most memory ever in use.", func(d *cadvisorSubject) uint64 { return d.memoryEvents.Peak })
	writeFamily(p, all, "container_memory_failcnt", "Times that memory use met its limit.", func(d *cadvisorSubject) uint64 { return d.memoryEvents.LimitHits })
	writeFamily(p, all, "container_oom_events_total", "Processes killed for want of memory.", func(d *cadvisorSubject) uint64 { return d.memoryEvents.OOMKills })
	p.family("container_memory_failures_total", "Page faults.")
	for _, d := range all {
		for _, scope := range []string{"container", "hierarchy"} {
			p.sample(d.labels.with("failure_type", "pgfault", "scope", scope), float64(d.memory.Faults), d.at)
			p.sample(d.labels.with("failure_type", "pgmajfault", "scope", scope), float64(d.memory.MajorFaults), d.at)
		}
	}
}

func writeDescriptors(p *metricWriter, all []*cadvisorSubject) {
	counted := slices.DeleteFunc(slices.Clone(all), func(d *cadvisorSubject) bool { return d.descriptors == nil })
	writeFamily(p, counted, "container_file_descriptors", "Descriptors that a container has open.", func(d *cadvisorSubject) uint64 { return d.descriptors.All })
	writeFamily(p, counted, "container_sockets", "Sockets that a container has open.", func(d *cadvisorSubject) uint64 { return d.descriptors.Sockets })
}

func (c *Collector) writePressure(p *metricWriter, all []*cadvisorSubject) {
	for _, resource := range []string{"cpu", "memory", "io"} {
		var tracked []*cadvisorSubject
		of := map[*cadvisorSubject]*usage.Pressure{}
		for _, d := range all {
			of[d] = c.pressure(d.cgroupStats, resource)
			if of[d] != nil {
				tracked = append(tracked, d)
			}
		}
		name := "container_pressure_" + resource
		writeFamily(p, tracked, name+"_waiting_seconds_total", "Time for which some of its tasks waited.", func(d *cadvisorSubject) float64 { return of[d].Some.Total.Seconds() })
		writeFamily(p, tracked, name+"_stalled_seconds_total", "Time for which all of its tasks waited.", func(d *cadvisorSubject) float64 { return of[d].Full.Total.Seconds() })
	}
}

func (c *Collector) writeDisks(ctx context.Context, p *metricWriter, all []*cadvisorSubject) {
	names := map[string]string{}
	device := func(number string) string {
		if names[number] == "" {
			name := number
			if target, err := os.Readlink(filepath.Join(c.options.SysDir, "dev/block", number)); err == nil {
				name = "/dev/" + filepath.Base(target)
			}
			names[number] = name
		}
		return names[number]
	}
	writeBlockIO := func(name, help string, value func(usage.BlockIO) uint64) {
		p.family(name, help)
		for _, d := range all {
			for _, t := range d.blockIO {
				p.sample(d.labels.with("device", device(t.Device)), float64(value(t)), d.at)
			}
		}
	}
	writeBlockIO("container_fs_reads_total", "Reads from a block device.", func(t usage.BlockIO) uint64 { return t.Reads })
	writeBlockIO("container_fs_writes_total", "Writes to a block device.", func(t usage.BlockIO) uint64 { return t.Writes })
	writeBlockIO("container_fs_reads_bytes_total", "Bytes read from a block device.", func(t usage.BlockIO) uint64 { return t.ReadBytes })
	writeBlockIO("container_fs_writes_bytes_total", "Bytes written to a block device.", func(t usage.BlockIO) uint64 { return t.WrittenBytes })

	disks := map[uint64]diskusage.Disk{}
	for _, path := range append(c.runtimeFolders(ctx), c.options.RootDir) {
		if disk, err := diskusage.FileSystem(path); err == nil {
			disks[disk.Device] = disk
		}
	}
	root := cadvisorLabels("/", nil, "", "", "")
	now := time.Now()
	writeFileSystems := func(name, help string, value func(diskusage.Disk) uint64) {
		p.family(name, help)
		for number, disk := range disks {
			p.sample(root.with("device", device(fmt.Sprintf("%d:%d", unix.Major(number), unix.Minor(number)))), float64(value(disk)), now)
		}
	}
	writeFileSystems("container_fs_usage_bytes", "Space used on a file system of the node.", func(d diskusage.Disk) uint64 { return d.Used })
	writeFileSystems("container_fs_limit_bytes", "Size of a file system of the node.", func(d diskusage.Disk) uint64 { return d.Capacity })
	writeFileSystems("container_fs_inodes_free", "Free inodes on a file system of the node.", func(d diskusage.Disk) uint64 { return d.InodesFree })
	writeFileSystems("container_fs_inodes_total", "Inodes on a file system of the node.", func(d diskusage.Disk) uint64 { return d.Inodes })
}

func (c *Collector) writeNetworks(ctx context.Context, p *metricWriter, r *snapshot) {
	node, pods := c.networks(ctx, r)
	var links []usage.Interface
	var of []labels
	add := func(l labels, all []usage.Interface) {
		for _, i := range all {
			links = append(links, i)
			of = append(of, l.with("interface", i.Name))
		}
	}
	add(cadvisorLabels("/", nil, "", "", ""), node)
	for i, pod := range r.pods {
		cgroup := cmp.Or(c.cgroupOf(pod.sandbox, pod.Pod, pod.SandboxID), pod.CgroupParent+"/"+pod.SandboxID)
		add(cadvisorLabels(cgroup, pod, "", sandboxImage, pod.SandboxID), pods[i])
	}
	now := time.Now()
	writeTraffic := func(suffix, what string, value func(usage.Traffic) uint64) {
		p.family("container_network_receive_"+suffix, what+" on the way in.")
		for i := range links {
			p.sample(of[i], float64(value(links[i].Received)), now)
		}
		p.family("container_network_transmit_"+suffix, what+" on the way out.")
		for i := range links {
			p.sample(of[i], float64(value(links[i].Sent)), now)
		}
	}
	writeTraffic("bytes_total", "Bytes", func(t usage.Traffic) uint64 { return t.Bytes })
	writeTraffic("packets_total", "Packets", func(t usage.Traffic) uint64 { return t.Packets })
	writeTraffic("packets_dropped_total", "Packets dropped", func(t usage.Traffic) uint64 { return t.Dropped })
	writeTraffic("errors_total", "Errors", func(t usage.Traffic) uint64 { return t.Errors })
}

func writeSpecs(p *metricWriter, all []*cadvisorSubject) {
	writeSpec := func(all []*cadvisorSubject, name, help string, value func(*cadvisorSubject) float64) {
		p.family(name, help)
		for _, d := range all {
			p.sample(d.labels, value(d), time.Time{})
		}
	}
	writeSpec(all, "container_start_time_seconds", "When it started, in Unix time.", func(d *cadvisorSubject) float64 { return float64(d.started.Unix()) })
	writeSpec(all, "container_spec_cpu_shares", "Its weight in sharing CPUs.", func(d *cadvisorSubject) float64 { return float64(d.limits.CPUShares) })
	writeSpec(all, "container_spec_cpu_period", "Microseconds in a quota period.", func(d *cadvisorSubject) float64 { return float64(d.limits.CPUPeriod.Microseconds()) })
	writeSpec(withQuota(all), "container_spec_cpu_quota", "Microseconds of CPU time in each period.", func(d *cadvisorSubject) float64 { return float64(d.limits.CPUQuota.Microseconds()) })
	writeSpec(all, "container_spec_memory_limit_bytes", "Limit on memory; 0 for none.", func(d *cadvisorSubject) float64 { return float64(d.memory.Limit) })
	writeSpec(all, "container_spec_memory_swap_limit_bytes", "Limit on swap, with memory on cgroup v1; 0 for none.", func(d *cadvisorSubject) float64 { return float64(d.limits.Swap) })
}

func (c *Collector) writeMachine(p *metricWriter) {
	machine := c.options.Resources.Machine()
	cores := map[[2]int]bool{}
	sockets := map[int]bool{}
	for _, cpu := range machine.CPUs {
		cores[[2]int{cpu.Socket, cpu.Core}] = true
		sockets[cpu.Socket] = true
	}
	p.single("machine_cpu_cores", "Logical CPUs.", float64(len(machine.CPUs)))
	p.single("machine_cpu_physical_cores", "Physical cores.", float64(len(cores)))
	p.single("machine_cpu_sockets", "CPU sockets.", float64(len(sockets)))
	p.single("machine_memory_bytes", "Installed memory.", float64(machine.Memory))
	p.single("machine_swap_bytes", "Swap space.", float64(machine.Swap))
}
