// Package proxy has the kernel send a Service's traffic to its pods. It is the
// counterpart of kube-proxy in nftables mode, for one machine and IPv4.
//
// No packet passes through the agent. The rules stay in the kernel when the agent
// exits, and each change replaces them in one transaction. A connection keeps
// the pod that it was first sent to.
//
// On the machine it keeps:
//
//   - an nftables table of its own (rules.go);
//   - a route for the Services' range, and the DNS server's address on lo (links.go);
//   - forwarding, hairpin mode and route_localnet on the pods' interface (links.go);
//   - an iptables chain, only where another program has set a policy of DROP (firewall.go).
//
// A [Proxy] is not safe for concurrent use.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/knftables"
)

const (
	// DNSPort is where the DNS server listens. The rules send port 53 there, so
	// that another program can still listen on port 53 of every address.
	DNSPort = 10253
	// commandTimeout bounds one pass of calls to nft and iptables.
	commandTimeout = 30 * time.Second
)

// A Route sends one port to a set of pods.
type Route struct {
	Protocol v1.Protocol
	// Address is a cluster IP or an external IP. The zero value stands for every
	// address of the machine, as for a node port.
	Address netip.Addr
	Port    uint16
	// Sources, unless nil, are the only networks that may connect.
	Sources []netip.Prefix
	// Affinity sends all connections from one address to the same endpoint.
	Affinity  bool
	Endpoints []netip.AddrPort
}

func (r Route) isNodePort() bool { return !r.Address.IsValid() }

// State is what the kernel should do.
type State struct {
	Routes []Route
	// Pods has the addresses of all pods that are not on the host's network, sorted.
	Pods []netip.Addr
}

// A Proxy programs the kernel for one range of Service addresses.
type Proxy struct {
	Range netip.Prefix
	// Localnet names the interfaces on which this proxy has turned route_localnet
	// on. The caller stores it, so that Remove can turn it off after a restart.
	Localnet []string

	nft knftables.Interface
	// applied is the state in the kernel, and rules its text. rules is nil before the first Apply.
	applied State
	rules   []rule
	// hasTable means that the table has been written, although a later step may have failed.
	hasTable bool
	// podLinks names the interfaces through which pods have been reached.
	podLinks []string
}

// DNSAddress returns the address that a range keeps for the DNS server. It is
// the tenth, as in a cluster.
func DNSAddress(services netip.Prefix) netip.Addr {
	address := services.Addr().As4()
	address[3] += 10
	return netip.AddrFrom4(address)
}

// CanServe reports whether the range is free and the kernel would take a table. It runs nft, but changes nothing.
func CanServe(services netip.Prefix) bool {
	return checkRange(services) == nil && (&Proxy{Range: services}).connect() == nil
}

// name is that of the table. It holds the range, since an installed agent and
// one that runs from a checkout may share a machine.
func (p *Proxy) name() string {
	return "deckhand_" + strings.ReplaceAll(p.Range.Addr().String(), ".", "_")
}

// RedirectsDNS reports whether this proxy has had the kernel send port 53 to [DNSPort].
func (p *Proxy) RedirectsDNS() bool { return p.hasTable }

// Apply brings the kernel in line with a state. It does nothing if that has not changed.
func (p *Proxy) Apply(ctx context.Context, state State) error {
	if p.rules == nil {
		return p.Repair(ctx, state)
	}
	rules := rulesFor(p.Range, state)
	if slices.Equal(rules, p.rules) {
		return nil
	}
	return p.apply(ctx, state, rules, false)
}

// Repair is like Apply, but takes nothing on the machine for granted. It mends
// what a firewall's reload or Docker's start has undone.
func (p *Proxy) Repair(ctx context.Context, state State) error {
	if err := p.addRange(); err != nil {
		return err
	}
	return p.apply(ctx, state, rulesFor(p.Range, state), true)
}

func (p *Proxy) apply(ctx context.Context, state State, rules []rule, repair bool) error {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	previous := p.applied
	p.rules = nil // If any step fails, the next call repeats them all.
	if err := p.writeTable(ctx, rules); err != nil {
		return err
	}
	p.hasTable = true
	knownLinks := len(p.podLinks)
	if err := p.prepareLinks(state, repair); err != nil {
		return err
	}
	if repair || len(p.podLinks) > knownLinks {
		if err := p.openFirewall(ctx); err != nil {
			return err
		}
	}
	if err := forgetStaleFlows(previous, state); err != nil {
		return err
	}
	p.applied = state
	p.rules = rules
	return nil
}

func (p *Proxy) connect() error {
	if p.nft != nil {
		return nil
	}
	nft, err := knftables.New(knftables.IPv4Family, p.name())
	if err != nil {
		return fmt.Errorf("cannot use nft, which Services need; install the package nftables: %w", err)
	}
	p.nft = nft
	return nil
}

func (p *Proxy) writeTable(ctx context.Context, rules []rule) error {
	if err := p.connect(); err != nil {
		return err
	}
	tx := p.nft.NewTransaction()
	tx.Add(&knftables.Table{})
	tx.Flush(&knftables.Table{})
	for _, chain := range chains() {
		tx.Add(&chain)
	}
	for _, r := range rules {
		tx.Add(&knftables.Rule{Chain: r.chain, Rule: r.text})
	}
	if err := p.nft.Run(ctx, tx); err != nil {
		return fmt.Errorf("write the nftables table %s: %w", p.name(), err)
	}
	return nil
}

// Remove takes the table, the route, the address and the iptables chain off the
// machine. It leaves forwarding and hairpin mode, on which others may have come to rely.
func (p *Proxy) Remove(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	p.rules = nil
	p.applied = State{}
	p.hasTable = false
	// route_localnet goes before the rule that makes it safe.
	if err := errors.Join(p.resetLocalnet(), p.removeRange(), p.closeFirewall(ctx)); err != nil {
		return err
	}
	if err := p.connect(); err != nil {
		return err
	}
	tx := p.nft.NewTransaction()
	tx.Add(&knftables.Table{}) // Deleting a table that is not there would be an error.
	tx.Delete(&knftables.Table{})
	return p.nft.Run(ctx, tx)
}
