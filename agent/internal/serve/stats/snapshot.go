package stats

import (
	"cmp"
	"context"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/agent/internal/podstate"
	"deckhand/internal/usage"
)

// A snapshot is the CPU and memory usage of everything on the node, read for one
// request. Each endpoint reads anything else that it shows by itself.
type snapshot struct {
	node    *cgroupStats // nil if err is set
	allPods *cgroupStats // nil without such a cgroup
	agent   *cgroupStats
	runtime *cgroupStats // nil unless its cgroup is known
	pods    []*pod
	err     error
}

// cgroupStats are the usage of a cgroup, or the runtime's stats in its place.
type cgroupStats struct {
	cgroup      string       // empty if the stats are not from a cgroup
	cached      *cachedStats // nil if the stats are not from a cgroup
	at, created time.Time
	cpu         usage.CPU
	nanoCores   *uint64 // nil if it is not known
	memory      usage.Memory
}

type pod struct {
	*podstate.Snapshot
	*cgroupStats
	sandbox    *cacheEntry
	containers []*container // those that run
}

type container struct {
	*podstate.Instance
	*cgroupStats
	entry *cacheEntry
}

// read takes a snapshot. Without cpuDetail, it reads only the total of CPU time.
func (c *Collector) read(ctx context.Context, cpuDetail bool) *snapshot {
	endRound := c.beginRound()
	defer endRound()
	r := &snapshot{}
	byPath := func(path string, pod *v1.Pod, created time.Time) (*cgroupStats, error) {
		if path == "" {
			return nil, nil
		}
		return c.readCgroup(c.entry(path), path, pod, nil, created, cpuDetail)
	}
	booted, _ := c.booted()
	r.node, r.err = byPath("/", nil, booted)
	r.allPods, _ = byPath(c.options.Resources.PodsCgroup(), nil, booted)
	if own, _ := c.options.Proc.OwnCgroup(); own != "/" {
		r.agent, _ = byPath(own, nil, c.started)
	}
	r.runtime, _ = byPath(c.options.RuntimeCgroup, nil, booted)
	for _, snapshot := range c.running() {
		p := &pod{Snapshot: snapshot, sandbox: c.entry(snapshot.SandboxID)}
		p.cgroupStats, _ = byPath(snapshot.CgroupParent, snapshot.Pod, snapshot.Observed.ReadySandbox().CreatedAt)
		var within *cachedStats
		if p.cgroupStats != nil {
			within = p.cached
		}
		for i := range snapshot.Observed.Instances {
			instance := &snapshot.Observed.Instances[i]
			if instance.State != podstate.Running || snapshot.Observed.LatestStarted(instance.Name) != instance {
				continue
			}
			ct := &container{Instance: instance, entry: c.entry(instance.ID)}
			ct.cgroupStats, _ = c.readCgroup(ct.entry, c.cgroupOf(ct.entry, snapshot.Pod, instance.ID), snapshot.Pod, within, instance.CreatedAt, cpuDetail)
			if ct.cgroupStats == nil {
				c.requestRuntimeStats(ctx, ct, time.Second)
			}
			p.containers = append(p.containers, ct)
		}
		r.pods = append(r.pods, p)
	}
	for _, p := range r.pods {
		p.complete(ctx)
	}
	return r
}

// running returns the pods that have a ready sandbox. Series are labelled by name,
// so if a force-deleted pod and a new one share a name, it returns only the newer.
func (c *Collector) running() []*podstate.Snapshot {
	all := slices.DeleteFunc(c.options.Pods(), func(s *podstate.Snapshot) bool { return s.Observed.ReadySandbox() == nil })
	byName := func(a, b *podstate.Snapshot) int {
		return cmp.Or(cmp.Compare(a.Pod.Namespace, b.Pod.Namespace), cmp.Compare(a.Pod.Name, b.Pod.Name))
	}
	slices.SortFunc(all, func(a, b *podstate.Snapshot) int {
		return cmp.Or(byName(a, b), b.Observed.ReadySandbox().CreatedAt.Compare(a.Observed.ReadySandbox().CreatedAt))
	})
	return slices.CompactFunc(all, func(a, b *podstate.Snapshot) bool { return byName(a, b) == 0 })
}

// readCgroup returns nil for no path, and where [Collector.cachedStatsOf] does.
func (c *Collector) readCgroup(k *cacheEntry, path string, pod *v1.Pod, within *cachedStats, created time.Time, cpuDetail bool) (_ *cgroupStats, err error) {
	if path == "" {
		return nil, nil
	}
	g := &cgroupStats{cgroup: path, at: time.Now(), created: created}
	g.cached, err = c.cachedStatsOf(k, path, pod, within)
	if g.cached == nil {
		return nil, err
	}
	g.memory = g.cached.memory
	if cpuDetail {
		g.cpu, err = g.cached.cpu()
		if err != nil {
			return nil, err
		}
	}
	g.cpu.Total = g.cached.cpuTime // It is the one that g.at dates.
	if path == "/" {
		g.memory.Limit = unsigned(c.options.Resources.Machine().Memory)
		total, free, _ := c.options.Proc.Swap()
		g.memory.Swap = total - min(free, total)
	}
	g.nanoCores = k.rate.add(created, sample{g.at, g.cpu.Total})
	return g, nil
}

func unsigned(n int64) uint64 { return uint64(max(n, 0)) }

func (c *Collector) requestRuntimeStats(ctx context.Context, ct *container, maxAge time.Duration) {
	ct.entry.containerStats.start(ctx, maxAge, func(ctx context.Context) (*cri.ContainerStatsResponse, error) {
		return c.options.Runtime.ContainerStats(ctx, &cri.ContainerStatsRequest{ContainerId: ct.ID})
	})
}

// complete takes from the runtime the stats that no cgroup gave, and drops the
// containers that still have none. A pod without a cgroup gets the sum of its containers.
func (p *pod) complete(ctx context.Context) {
	p.containers = slices.DeleteFunc(p.containers, func(ct *container) bool {
		if ct.cgroupStats == nil {
			reply, _ := ct.entry.containerStats.wait(ctx)
			ct.cgroupStats = fromRuntime(ct, reply.GetStats())
		}
		return ct.cgroupStats == nil
	})
	if p.cgroupStats != nil {
		return
	}
	p.cgroupStats = &cgroupStats{at: time.Now(), created: p.Observed.ReadySandbox().CreatedAt, nanoCores: new(uint64(0))}
	for _, ct := range p.containers {
		p.cpu.Total += ct.cpu.Total
		if ct.nanoCores != nil {
			*p.nanoCores += *ct.nanoCores
		}
		p.memory.Usage += ct.memory.Usage
		p.memory.WorkingSet += ct.memory.WorkingSet
		p.memory.RSS += ct.memory.RSS
		p.memory.Swap += ct.memory.Swap
		p.memory.Faults += ct.memory.Faults
		p.memory.MajorFaults += ct.memory.MajorFaults
	}
}

func fromRuntime(ct *container, s *cri.ContainerStats) *cgroupStats {
	cpu := s.GetCpu()
	m := s.GetMemory()
	if cpu.GetUsageCoreNanoSeconds() == nil || m == nil {
		return nil
	}
	g := &cgroupStats{at: time.Unix(0, cpu.GetTimestamp()), created: ct.CreatedAt, memory: usage.Memory{
		Usage: m.GetUsageBytes().GetValue(), WorkingSet: m.GetWorkingSetBytes().GetValue(), RSS: m.GetRssBytes().GetValue(),
		Faults: m.GetPageFaults().GetValue(), MajorFaults: m.GetMajorPageFaults().GetValue(),
		Swap: s.GetSwap().GetSwapUsageBytes().GetValue(), Limit: unsigned(ct.Resources.GetMemoryLimitInBytes()),
	}}
	g.cpu.Total = time.Duration(cpu.GetUsageCoreNanoSeconds().GetValue()) //nolint:gosec // That is 292 years.
	g.nanoCores = ct.entry.rate.add(g.created, sample{g.at, g.cpu.Total})
	return g
}

// swapLimit returns how much swap a cgroup can use: the machine's, if it has no lower limit.
func (c *Collector) swapLimit(g *cgroupStats) uint64 {
	limit := unsigned(c.options.Resources.Machine().Swap)
	if limit > 0 && g.cgroup != "" {
		if own, limited := c.cgroups.SwapLimit(g.cgroup, g.memory.Limit); limited {
			return min(own, limit)
		}
	}
	return limit
}

func (c *Collector) pressure(g *cgroupStats, resource string) *usage.Pressure {
	if !c.options.Pressure || g.cgroup == "" {
		return nil
	}
	return c.cgroups.Pressure(g.cgroup, resource)
}

// processes lists those in and below a cgroup, if there is one.
func (c *Collector) processes(cgroup string) (pids []int) {
	if cgroup != "" {
		pids, _ = c.cgroups.Processes(cgroup)
	}
	return pids
}
