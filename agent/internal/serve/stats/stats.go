// Package stats serves the resource usage of the node, its pods and their
// containers: /stats/summary, /metrics/resource and /metrics/cadvisor. Its
// counterparts in the kubelet are the stats provider and cAdvisor.
//
// A request reads the cgroups' own files, and asks the runtime only for what they
// lack: writable layers, and containers that run inside a virtual machine or a
// user-space kernel. Only CPU time is sampled in the background, for rates, and
// only while somebody asks for summaries.
//
// # Concurrency
//
// Requests run side by side. Collector.mu guards only the map of cache entries and
// the sampler, and is never held across a read. A call to the runtime is waited
// for briefly and is never in flight twice, so a hung container loses only its own stats.
package stats

import (
	"context"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/agent/internal/podstate"
	"deckhand/cm"
	"deckhand/internal/usage"
	"deckhand/volumemanager"
)

// startTimeout is how long a request waits for an agent that is starting.
const startTimeout = 5 * time.Second

// Options are a collector's dependencies.
type Options struct {
	NodeName string
	RootDir  string
	Proc     usage.Proc
	SysDir   string // where sysfs is mounted
	// RuntimeCgroup is the container runtime's own, if it is known.
	RuntimeCgroup string
	// Pressure adds the kernel's pressure stall information.
	Pressure bool
	// WithoutHugePages leaves their pools, which no working set counts, out of the node's available memory.
	WithoutHugePages bool

	// Started is closed once the sources below may be called.
	Started   <-chan struct{}
	Resources Resources
	Runtime   Runtime
	Pods      func() []*podstate.Snapshot
	Volumes   func(context.Context) map[types.UID][]volumemanager.VolumeStats
}

// Resources knows the machine, and where its cgroups are.
type Resources interface {
	usage.Layout
	Machine() *cm.Machine
	PodsCgroup() string
	QOSCgroups() []string
	ContainerCgroup(pod *v1.Pod, id string) string
}

// Runtime is what this package needs of the container runtime. Its calls must
// have deadlines of their own.
type Runtime interface {
	ContainerStats(context.Context, *cri.ContainerStatsRequest, ...grpc.CallOption) (*cri.ContainerStatsResponse, error)
	ListContainerStats(context.Context, *cri.ListContainerStatsRequest, ...grpc.CallOption) (*cri.ListContainerStatsResponse, error)
	PodSandboxStats(context.Context, *cri.PodSandboxStatsRequest, ...grpc.CallOption) (*cri.PodSandboxStatsResponse, error)
	ImageFsInfo(context.Context, *cri.ImageFsInfoRequest, ...grpc.CallOption) (*cri.ImageFsInfoResponse, error)
}

// A Collector reads stats on request.
type Collector struct {
	options Options
	cgroups usage.Cgroups
	started time.Time
	booted  func() (time.Time, error)

	layers      cachedCall[*cri.ListContainerStatsResponse]
	fileSystems cachedCall[*cri.ImageFsInfoResponse]

	mu      sync.Mutex
	entries map[string]*cacheEntry // by container id, sandbox id or cgroup path
	round   uint64                 // counts snapshots
	// sampler is nil unless snapshots are being taken in the background, until sampleUntil.
	sampler     *time.Timer
	sampleUntil time.Time
}

// A cacheEntry is what is kept about a container, a sandbox or a cgroup between requests.
type cacheEntry struct {
	round       uint64 // of the last snapshot that used it
	cgroup      string // of a container or sandbox, once found
	rate        cpuRate
	cached      atomic.Pointer[cachedStats]
	descriptors atomic.Pointer[countedDescriptors]
	process     atomic.Pointer[podProcess] // of a sandbox

	containerStats cachedCall[*cri.ContainerStatsResponse]
	sandboxStats   cachedCall[*cri.PodSandboxStatsResponse]
}

// New returns a collector that has read nothing yet.
func New(options Options) *Collector {
	return &Collector{
		options: options, cgroups: usage.Cgroups{Layout: options.Resources}, started: time.Now(),
		booted: sync.OnceValues(options.Proc.Booted), entries: map[string]*cacheEntry{},
	}
}

// Handlers returns the endpoints by path.
func (c *Collector) Handlers() map[string]http.Handler {
	return map[string]http.Handler{
		"/stats/summary":    c.afterStart(c.serveSummary),
		"/metrics/resource": c.afterStart(c.serveResource),
		"/metrics/cadvisor": c.afterStart(c.serveCadvisor),
	}
}

func (c *Collector) afterStart(serve http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-c.options.Started:
			serve(w, r)
		case <-time.After(startTimeout):
			http.Error(w, "no stats yet: the agent is waiting for the container runtime", http.StatusServiceUnavailable)
		}
	}
}

// entry returns the cache entry for a key, creating it if needed, and marks it as in use.
func (c *Collector) entry(key string) *cacheEntry {
	c.mu.Lock()
	defer c.mu.Unlock()
	k := c.entries[key]
	if k == nil {
		k = &cacheEntry{}
		c.entries[key] = k
	}
	k.round = c.round
	return k
}

// beginRound starts a snapshot. Calling end drops the cache entries that the snapshot did not use.
func (c *Collector) beginRound() (end func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.round++
	round := c.round
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		for key, k := range c.entries {
			if k.round < round {
				delete(c.entries, key)
			}
		}
	}
}

// cgroupOf finds the cgroup of a container or a sandbox, which never moves.
func (c *Collector) cgroupOf(k *cacheEntry, pod *v1.Pod, id string) string {
	c.mu.Lock()
	path := k.cgroup
	c.mu.Unlock()
	if path == "" {
		path = c.options.Resources.ContainerCgroup(pod, id)
		c.mu.Lock()
		k.cgroup = path
		c.mu.Unlock()
	}
	return path
}
