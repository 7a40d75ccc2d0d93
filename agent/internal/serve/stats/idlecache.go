package stats

import (
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"

	"deckhand/internal/usage"
)

// idleCacheTTL bounds the age of what can change even in an idle cgroup:
// write-back, and the ageing of its file pages.
const idleCacheTTL = time.Minute

// cachedStats are a cgroup's stats, which are reused for as long as it is idle.
// An idle pod then costs two file reads, where each of its cgroups would take twenty.
type cachedStats struct {
	at      time.Time
	pod     *v1.Pod // A resize replaces the pod, which invalidates the cache.
	cpuTime time.Duration
	memory  usage.Memory
	// within is set for a container: the stats that its pod had when these were last found current.
	within *cachedStats

	// These are read when they are first asked for.
	cpu       func() (usage.CPU, error)
	details   func() details
	processes func() uint64
}

// details are the stats that only /metrics/cadvisor shows.
type details struct {
	limits       usage.Limits
	memoryEvents usage.MemoryEvents
	blockIO      []usage.BlockIO
	tasks        uint64
}

// cachedStatsOf returns a cgroup's cached stats if its CPU time and memory usage have not changed
// since they were read, and otherwise reads new ones. A pod's figures include its containers', so a
// container is not looked at while within, its pod's stats, stay the same.
// It returns nil for a cgroup in which nothing ever ran: gVisor makes such a one for each container.
func (c *Collector) cachedStatsOf(k *cacheEntry, path string, pod *v1.Pod, within *cachedStats) (*cachedStats, error) {
	last := k.cached.Load()
	recent := last != nil && pod != nil && last.pod == pod && time.Since(last.at) < idleCacheTTL
	if recent && within != nil && last.within == within {
		return last, nil
	}
	cpuTime, err := c.cgroups.CPUTime(path)
	if err != nil || cpuTime == 0 && path != "/" && path != c.options.Resources.PodsCgroup() {
		return nil, err
	}
	if recent && last.cpuTime == cpuTime {
		if now, err := c.cgroups.MemoryUsage(path); err == nil && now == last.memory.Usage {
			if last.within != within {
				last = new(*last)
				last.within = within
				k.cached.Store(last)
			}
			return last, nil
		}
	}
	memory, err := c.cgroups.Memory(path)
	if err != nil {
		return nil, err
	}
	s := &cachedStats{
		at: time.Now(), pod: pod, cpuTime: cpuTime, memory: memory, within: within,
		cpu:       sync.OnceValues(func() (usage.CPU, error) { return c.cgroups.CPU(path) }),
		processes: sync.OnceValue(func() uint64 { return uint64(len(c.processes(path))) }),
		details: sync.OnceValue(func() details {
			tasks, _ := c.cgroups.Tasks(path)
			return details{c.cgroups.Limits(path), c.cgroups.MemoryEvents(path), c.cgroups.BlockIO(path), tasks}
		}),
	}
	k.cached.Store(s)
	return s, nil
}

// processCount returns zero for stats that are not from a cgroup.
func (g *cgroupStats) processCount() uint64 {
	if g.cached == nil {
		return 0
	}
	return g.cached.processes()
}

// A podProcess is a process in a pod's network namespace.
type podProcess struct {
	pid    int
	within *cachedStats // the pod's when it was found
}

// processOf returns zero if a pod has no process. It looks again only if the pod has used CPU time, without which no process starts or exits.
func (c *Collector) processOf(p *pod) (pid int) {
	if known := p.sandbox.process.Load(); known != nil && p.cached != nil && known.within == p.cached {
		return known.pid
	}
	pids := c.processes(c.cgroupOf(p.sandbox, p.Pod, p.SandboxID))
	if len(pids) == 0 && len(p.containers) > 0 { // Not every runtime keeps a process in the sandbox.
		pids = c.processes(p.containers[0].cgroup)
	}
	if len(pids) > 0 {
		pid = pids[0]
		p.sandbox.process.Store(&podProcess{pid, p.cached})
	}
	return pid
}

// countedDescriptors are a container's descriptors at one time.
type countedDescriptors struct {
	usage.Descriptors
	at      time.Time
	counted bool
}

// descriptorsOf returns nil if a container's cannot be counted. Counting costs a
// system call for each, so even a busy container's count is reused for idleCacheTTL.
func (c *Collector) descriptorsOf(ct *container) *usage.Descriptors {
	if ct.cgroup == "" {
		return nil
	}
	d := ct.entry.descriptors.Load()
	if d == nil || time.Since(d.at) >= idleCacheTTL {
		d = &countedDescriptors{at: time.Now()}
		d.Descriptors, d.counted = c.options.Proc.Descriptors(c.processes(ct.cgroup))
		ct.entry.descriptors.Store(d)
	}
	if !d.counted {
		return nil
	}
	return &d.Descriptors
}
