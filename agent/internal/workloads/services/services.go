// Package services serves Services on a node with no cluster. It does the parts
// of the API server (allocate.go) and of the endpoints controller (endpoints.go),
// and drives package proxy and package dns (plan.go, run.go).
//
// # Guarantees
//
// Until the manifests have a Service or a workload, it changes nothing on the
// machine. A Service keeps its address and ports across edits and restarts. A
// restarted agent leaves the kernel's rules alone until it knows every pod, so
// traffic flows meanwhile. Once the manifests need it no more, and the pods that
// were given its DNS server have gone, it removes what it set up.
//
// # Concurrency
//
// The goroutine of [Manager.Run] alone changes the machine. The other methods
// change the wanted state under Manager.mu, and wake it.
package services

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"maps"
	"net/netip"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"deckhand/agent/internal/podstate"
	"deckhand/agent/internal/workloads/proxy"
	"deckhand/internal/record"
	"deckhand/internal/wake"
)

const recordVersion = 1

// Options configure a [Manager].
type Options struct {
	// Range holds the cluster IPs and the DNS server's address.
	Range netip.Prefix
	// ServeDNS is false if clusterDNS names another server.
	ServeDNS bool
	// Domain is clusterDomain; empty means cluster.local.
	Domain string
	// ResolvConf names the servers to which other names are forwarded.
	ResolvConf string
	// Sources are those of manifests. All must have reported before anything is removed.
	Sources []podstate.Source
	// Pods returns every pod on the node.
	Pods func() []*podstate.Snapshot
	// PodsKnown is closed once that list is complete.
	PodsKnown <-chan struct{}

	RecordPath, BootID string
}

// stored is the record. It exists from before the first change to the machine until after the last.
type stored struct {
	Range       netip.Prefix          `json:"range"`
	Allocations map[string]allocation `json:"allocations,omitempty"`
	Published   map[hostPort]string   `json:"published,omitempty"`
	Localnet    []string              `json:"localnet,omitempty"`
}

// A report is what one source of manifests holds.
type report struct {
	services     []*v1.Service
	hasWorkloads bool
}

// A dnsState says whether pods can reach the DNS server.
type dnsState int

const (
	dnsUntried dnsState = iota // no pass has ended yet
	dnsUp
	dnsDown
)

// A Manager serves the Services of one node.
type Manager struct {
	options Options
	file    record.File[stored]
	changed wake.Signal
	synced  wake.Broadcast
	// saving keeps the record's writes in order. It is taken before mu.
	saving sync.Mutex
	saved  *stored // what the file holds; nil if there is none

	mu      sync.Mutex
	reports map[podstate.Source]report
	// services are those of all reports with their allocations, by namespace and name.
	// The slice is replaced, never changed.
	services           []*v1.Service
	allocationProblems map[string]string
	state              stored
	// active means that the machine has, or is about to get, rules and a DNS server.
	active bool
	dns    dnsState
	// forecast stands in for dns until a pass has ended. It runs nft once, so call it without mu.
	forecast func() bool
	// clients are the pods that may have the DNS server in their resolv.conf.
	clients   map[types.UID]bool
	withdrawn map[types.UID]bool
	// passesBegun and passesEnded count Run's passes, so that Withdraw can wait for a later one.
	passesBegun, passesEnded int
	lastError                error
	statuses                 []Status
}

// New returns a manager that has no Services. It touches nothing.
func New(options Options) *Manager {
	options.Domain = cmp.Or(options.Domain, "cluster.local")
	m := &Manager{
		options: options, file: record.File[stored]{Path: options.RecordPath, Version: recordVersion, BootID: options.BootID},
		reports: map[podstate.Source]report{}, clients: map[types.UID]bool{}, withdrawn: map[types.UID]bool{},
	}
	m.forgetDNSStateLocked()
	return m
}

func (m *Manager) forgetDNSStateLocked() {
	m.dns = dnsUntried
	m.forecast = sync.OnceValue(func() bool { return proxy.CanServe(m.options.Range) })
}

// Load reads the record. Call it before any other method. Only a record from a newer release is an error.
func (m *Manager) Load(ctx context.Context) error {
	state, sameBoot, err := m.file.Load()
	switch {
	case errors.Is(err, record.ErrNewer):
		return err
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		klog.FromContext(ctx).Error(err, "Cannot use the record of Services; their addresses are derived from their names again")
	default:
		m.saved = new(state)
	}
	if !sameBoot { // The kernel has forgotten these, and another program may have taken a port.
		state.Published, state.Localnet = nil, nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state = state
	m.active = true
	return nil
}

// SetServices takes all the Services of one source, and whether it has a
// workload. It allocates and records their addresses before it returns, so call
// it before the same report's pods can start.
func (m *Manager) SetServices(from podstate.Source, services []*v1.Service, hasWorkloads bool) {
	m.mu.Lock()
	m.reports[from] = report{services, hasWorkloads}
	m.allocateLocked()
	m.active = m.active || m.wantedLocked()
	m.mu.Unlock()
	m.save(klog.Background())
	m.changed.Fire()
}

func (m *Manager) allocateLocked() {
	byKey := map[string]*v1.Service{}
	for _, from := range slices.Backward(m.options.Sources) { // Of two with one name, the first source's counts.
		for _, service := range m.reports[from].services {
			byKey[keyOf(service)] = service
		}
	}
	services := make([]*v1.Service, 0, len(byKey))
	for _, key := range slices.Sorted(maps.Keys(byKey)) {
		services = append(services, byKey[key])
	}
	m.state.Allocations, m.allocationProblems = allocate(m.options.Range, services, m.state.Allocations, !m.allReportedLocked())
	for i, service := range services {
		services[i] = withAllocation(service, m.state.Allocations[keyOf(service)])
	}
	m.services = services
}

func (m *Manager) allReportedLocked() bool { return len(m.reports) == len(m.options.Sources) }

// wantedLocked reports whether the manifests need Services and names.
func (m *Manager) wantedLocked() bool {
	for _, r := range m.reports {
		if r.hasWorkloads || len(r.services) > 0 {
			return true
		}
	}
	return false
}

// save brings the record in line with the state. After a failure, the next pass tries again.
func (m *Manager) save(logger klog.Logger) {
	m.saving.Lock()
	defer m.saving.Unlock()
	m.mu.Lock()
	state, active := m.state, m.active
	m.mu.Unlock()
	if !state.Range.IsValid() {
		state.Range = m.options.Range
	}
	var err error
	switch {
	case !active && m.saved != nil:
		err = m.file.Remove()
		if err == nil {
			m.saved = nil
		}
	case active && (m.saved == nil || !sameStored(*m.saved, state)):
		err = m.file.Save(state)
		if err == nil {
			m.saved = &state
		}
	}
	if err != nil {
		logger.Error(err, "Cannot update the record of Services")
	}
}

func sameStored(a, b stored) bool {
	return a.Range == b.Range && maps.EqualFunc(a.Allocations, b.Allocations, sameAllocation) &&
		maps.Equal(a.Published, b.Published) && slices.Equal(a.Localnet, b.Localnet)
}

// PodsChanged says that a pod has a new snapshot, or has gone. It never blocks.
func (m *Manager) PodsChanged() { m.changed.Fire() }

// AssignResolver returns the DNS server and the domain for a pod's resolv.conf,
// or empty strings if the pod is to have the machine's. The server then runs for
// as long as the pod does.
func (m *Manager) AssignResolver(uid types.UID) (server, domain string) {
	m.mu.Lock()
	wanted, state, forecast := m.options.ServeDNS && m.wantedLocked(), m.dns, m.forecast
	m.mu.Unlock()
	// The machine's servers at least know the names outside.
	if !wanted || state == dnsDown || state == dnsUntried && !forecast() {
		return "", ""
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.wantedLocked() { // The last Service has gone meanwhile.
		return "", ""
	}
	m.clients[uid] = true
	return proxy.DNSAddress(m.options.Range).String(), m.options.Domain
}

// LinkedTo returns the Services for which a pod gets environment variables.
func (m *Manager) LinkedTo(_ context.Context, pod *v1.Pod, _ bool) (linked []*v1.Service, _ error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, service := range m.services {
		hasAddress := needsClusterIP(service) && service.Spec.ClusterIP != ""
		if hasAddress && service.Namespace == pod.Namespace && ptr.Deref(pod.Spec.EnableServiceLinks, true) {
			linked = append(linked, service)
		}
	}
	return linked, nil
}

// Withdraw takes a pod out of every Service. It returns once the kernel sends the
// pod no new connection, and sends them to each pod that was ready at the call.
// If the rules cannot be written, it returns that error.
func (m *Manager) Withdraw(ctx context.Context, uid types.UID) error {
	m.mu.Lock()
	m.withdrawn[uid] = true
	active, pass := m.active, m.passesBegun+1
	m.mu.Unlock()
	m.changed.Fire()
	for active {
		synced := m.synced.Next()
		m.mu.Lock()
		done, err := m.passesEnded >= pass, m.lastError
		m.mu.Unlock()
		if done {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-synced:
		}
	}
	return nil
}

// Statuses returns the Services by namespace and name.
func (m *Manager) Statuses() []Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	statuses := slices.Clone(m.statuses)
	for i, status := range statuses {
		if m.lastError != nil {
			statuses[i].Problem = m.lastError.Error()
		} else if problem := m.allocationProblems[keyOf(status.Service)]; problem != "" {
			statuses[i].Problem = problem
		}
	}
	return statuses
}
