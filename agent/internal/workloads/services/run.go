package services

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/podstate"
	"deckhand/agent/internal/workloads/dns"
	"deckhand/agent/internal/workloads/proxy"
	"deckhand/internal/backoff"
	"deckhand/internal/sleep"
)

const (
	// adoptionTimeout is how long a restarted agent leaves the rules alone for a
	// source that is silent, or for a pod whose state cannot be read.
	adoptionTimeout = 15 * time.Second
	// repairPeriod is how often the rules are written although nothing has changed.
	// A firewall's reload deletes them, and sends no notice.
	repairPeriod = time.Minute
	// minPassInterval merges the many snapshots of a pod's start into a few passes.
	minPassInterval = 20 * time.Millisecond
)

// A runner is the state of the goroutine of [Manager.Run].
type runner struct {
	*Manager
	proxy   proxy.Proxy
	server  dns.Server
	stopDNS func() // nil while the server is not listening
	// podAddresses is read by the DNS server's goroutines. It is sorted.
	podAddresses atomic.Pointer[[]netip.Addr]

	// These are the inputs of the last pass that succeeded.
	lastServices []*v1.Service
	lastBackends []backend
}

// Run serves until ctx ends. It leaves the kernel's rules in place.
func (m *Manager) Run(ctx context.Context) {
	r := &runner{Manager: m, proxy: proxy.Proxy{Range: m.options.Range}}
	dnsAddress := proxy.DNSAddress(m.options.Range)
	r.server.IsClient = r.isClient
	r.server.Upstreams = func() ([]string, error) { return dns.UpstreamsIn(m.options.ResolvConf, dnsAddress) }
	defer r.stopServingDNS()
	r.adopt(ctx)

	retry := backoff.Exponential{Initial: time.Second, Max: repairPeriod}
	repairAt := time.Now()
	for ctx.Err() == nil {
		repair := !time.Now().Before(repairAt)
		active, err := r.pass(ctx, repair)
		if err != nil {
			repairAt = time.Now().Add(retry.Next())
		} else if repair {
			retry.Reset()
			repairAt = time.Now().Add(repairPeriod)
		}
		var due <-chan time.Time // An inactive manager has no timer.
		if active {
			sleep.For(ctx, minPassInterval)
			due = time.After(time.Until(repairAt))
		}
		select {
		case <-ctx.Done():
		case <-m.changed.C():
		case <-due:
		}
	}
}

// adopt waits, if an earlier agent has left rules, until each pod's readiness is
// known again. Rules that were written before then would cut off its traffic.
func (r *runner) adopt(ctx context.Context) {
	r.mu.Lock()
	inherited := r.state.Range.IsValid() || r.active && !r.wantedLocked()
	r.proxy.Localnet = slices.Clone(r.state.Localnet)
	r.mu.Unlock()
	if !inherited {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, adoptionTimeout)
	defer cancel()
	select {
	case <-ctx.Done():
	case <-r.options.PodsKnown:
	}
	unobserved := func(pod *podstate.Snapshot) bool { return pod.Stage == podstate.Active && pod.Pod.Status.Phase == "" }
	for ctx.Err() == nil && slices.ContainsFunc(r.options.Pods(), unobserved) {
		select {
		case <-ctx.Done():
		case <-r.changed.C():
		}
	}
	pods := r.options.Pods()
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, pod := range pods { // Any of them may have been given the DNS server.
		r.clients[pod.Pod.UID] = true
	}
}

// pass brings the machine in line with the Services and the pods, once.
func (r *runner) pass(ctx context.Context, repair bool) (active bool, err error) {
	r.mu.Lock()
	r.passesBegun++
	active = r.active
	r.mu.Unlock()
	if active {
		active, err = r.sync(ctx, repair)
		r.save(klog.FromContext(ctx))
	}
	r.mu.Lock()
	if err != nil && ctx.Err() == nil && (r.lastError == nil || r.lastError.Error() != err.Error()) {
		klog.FromContext(ctx).Error(err, "Cannot serve Services; trying again")
	}
	r.lastError = err
	r.passesEnded++
	r.mu.Unlock()
	r.synced.Fire()
	return active, err
}

func (r *runner) sync(ctx context.Context, repair bool) (active bool, err error) {
	r.mu.Lock()
	// The pods are read under the lock, so that they are no older than any entry
	// of clients and withdrawn.
	pods := r.options.Pods()
	r.forgetGonePodsLocked(pods)
	backends := backendsOf(pods, r.withdrawn)
	services, state, failedBefore := r.services, r.state, r.lastError != nil
	allReported := r.allReportedLocked()
	needed := r.wantedLocked() || len(r.clients) > 0 || !allReported
	r.mu.Unlock()
	if !needed {
		return r.deactivate(ctx)
	}
	if !repair && !failedBefore && r.lastServices != nil && slices.Equal(services, r.lastServices) && slices.EqualFunc(backends, r.lastBackends, sameBackend) {
		return true, nil
	}
	if state.Range.IsValid() && state.Range != r.options.Range { // --service-cidr was changed.
		if err := (&proxy.Proxy{Range: state.Range}).Remove(ctx); err != nil {
			return true, err
		}
	}
	next := planFor(services, backends, machine{published: state.Published, inUse: portInUse, forwards: proxy.ForwardsForOthers()})
	r.podAddresses.Store(&next.kernel.Pods)
	r.server.SetZone(dns.NewZone(r.options.Domain, next.names))
	if repair {
		err = r.proxy.Repair(ctx, next.kernel)
	} else {
		err = r.proxy.Apply(ctx, next.kernel)
	}
	if r.options.ServeDNS && r.stopDNS == nil { // Even after an error, running pods may reach it through earlier rules.
		var listenErr error
		r.stopDNS, listenErr = r.server.Listen(ctx, netip.AddrPortFrom(proxy.DNSAddress(r.options.Range), proxy.DNSPort))
		err = cmp.Or(err, listenErr)
	}
	r.lastServices, r.lastBackends = services, backends
	r.mu.Lock()
	defer r.mu.Unlock()
	r.statuses = next.statuses
	r.dns = dnsDown
	if r.stopDNS != nil && r.proxy.RedirectsDNS() {
		r.dns = dnsUp
	}
	r.state.Range = r.options.Range
	r.state.Published = next.published
	r.state.Localnet = slices.Clone(r.proxy.Localnet)
	return true, err
}

func (r *runner) forgetGonePodsLocked(pods []*podstate.Snapshot) {
	live := make(map[types.UID]bool, len(pods))
	for _, pod := range pods {
		live[pod.Pod.UID] = pod.Stage < podstate.Stopped
	}
	gone := func(uid types.UID, _ bool) bool { return !live[uid] }
	maps.DeleteFunc(r.clients, gone)
	maps.DeleteFunc(r.withdrawn, gone)
}

// deactivate removes all that the manager has set up on the machine.
func (r *runner) deactivate(ctx context.Context) (active bool, err error) {
	r.stopServingDNS()
	r.lastServices = nil
	r.mu.Lock()
	if r.state.Range.IsValid() {
		r.proxy.Range = r.state.Range // It may be an earlier agent's.
	}
	r.statuses = nil
	r.forgetDNSStateLocked()
	r.mu.Unlock()
	if err := r.proxy.Remove(ctx); err != nil {
		r.proxy = proxy.Proxy{Range: r.options.Range, Localnet: r.proxy.Localnet}
		return true, err
	}
	r.proxy = proxy.Proxy{Range: r.options.Range}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.active = r.wantedLocked() // A Service may have come meanwhile.
	r.state = stored{Allocations: r.state.Allocations}
	return r.active, nil
}

func (r *runner) stopServingDNS() {
	if r.stopDNS != nil {
		r.stopDNS()
		r.stopDNS = nil
	}
}

// isClient reports whether an address is a pod's or the machine's own. For an
// unknown one it reads the pods afresh, since a container may ask before the next pass.
func (r *runner) isClient(address netip.Addr) bool {
	if address == proxy.DNSAddress(r.options.Range) {
		return true // The machine's own queries come from it.
	}
	if _, known := slices.BinarySearchFunc(*r.podAddresses.Load(), address, netip.Addr.Compare); known {
		return true
	}
	text := address.String()
	return slices.ContainsFunc(r.options.Pods(), func(pod *podstate.Snapshot) bool {
		return slices.Contains(pod.Pod.Status.PodIPs, v1.PodIP{IP: text})
	})
}

// portInUse reports whether a program listens on a port of any of the machine's
// addresses. It finds out by listening on it for a moment.
func portInUse(protocol v1.Protocol, port uint16) bool {
	var socket io.Closer
	var err error
	switch protocol {
	case v1.ProtocolTCP:
		socket, err = net.ListenTCP("tcp4", &net.TCPAddr{Port: int(port)})
	case v1.ProtocolUDP:
		socket, err = net.ListenUDP("udp4", &net.UDPAddr{Port: int(port)})
	default:
		return false
	}
	if err == nil {
		_ = socket.Close()
	}
	return errors.Is(err, syscall.EADDRINUSE)
}
