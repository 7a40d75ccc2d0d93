package proxy

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// loopbackIndex is the index of lo in every network namespace.
const loopbackIndex = 1

func ipNet(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), 32)}
}

// rangeOnLoopback returns the DNS server's address, and the route without which
// a machine that has no default route could not connect to a Service. With the
// scope "host", the kernel picks the address for no other traffic.
func (p *Proxy) rangeOnLoopback() (netlink.Link, *netlink.Addr, *netlink.Route) {
	dns := DNSAddress(p.Range)
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex, Name: "lo"}},
		&netlink.Addr{IPNet: ipNet(netip.PrefixFrom(dns, 32)), Scope: unix.RT_SCOPE_HOST},
		&netlink.Route{LinkIndex: loopbackIndex, Dst: ipNet(p.Range), Src: dns.AsSlice(), Scope: netlink.SCOPE_LINK}
}

// checkRange refuses a range that would hide part of one of the machine's networks.
func checkRange(services netip.Prefix) error {
	addresses, err := MachineNetworks()
	if err != nil {
		return err
	}
	for _, theirs := range addresses {
		if theirs.Overlaps(services) && theirs.Addr() != DNSAddress(services) {
			return fmt.Errorf("the Services' range %s overlaps this machine's network %s; choose another with --service-cidr", services, theirs)
		}
	}
	return nil
}

func (p *Proxy) addRange() error {
	if err := checkRange(p.Range); err != nil {
		return err
	}
	loopback, address, route := p.rangeOnLoopback()
	if err := netlink.AddrReplace(loopback, address); err != nil {
		return fmt.Errorf("add the DNS server's address %s: %w", address.IP, err)
	}
	if err := netlink.RouteReplace(route); err != nil {
		return fmt.Errorf("add a route to %s: %w", p.Range, err)
	}
	return nil
}

func (p *Proxy) removeRange() error {
	loopback, address, route := p.rangeOnLoopback()
	if err := netlink.RouteDel(route); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("remove the route to %s: %w", p.Range, err)
	}
	if err := netlink.AddrDel(loopback, address); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
		return fmt.Errorf("remove the DNS server's address %s: %w", address.IP, err)
	}
	return nil
}

// MachineNetworks returns the machine's own addresses, each with its network's length.
func MachineNetworks() ([]netip.Prefix, error) {
	addresses, err := net.InterfaceAddrs()
	var networks []netip.Prefix
	for _, address := range addresses {
		if network, err := netip.ParsePrefix(address.String()); err == nil {
			networks = append(networks, network)
		}
	}
	return networks, err
}

// prepareLinks lets Service traffic pass the interfaces that lead to pods. Unless
// all is set, it looks only at pods that are new.
func (p *Proxy) prepareLinks(state State, all bool) error {
	indexes := map[int]bool{}
	for _, pod := range state.Pods {
		if _, known := slices.BinarySearchFunc(p.applied.Pods, pod, netip.Addr.Compare); known && !all {
			continue
		}
		// A pod that has just lost its network has no route, or only the default one.
		if routes, _ := netlink.RouteGet(pod.AsSlice()); len(routes) > 0 && routes[0].Gw == nil {
			indexes[routes[0].LinkIndex] = true
		}
	}
	if len(indexes) > 0 {
		if err := p.enableForwarding(indexes); err != nil {
			return err
		}
	}
	if !slices.ContainsFunc(state.Routes, Route.isNodePort) {
		return nil
	}
	for _, name := range p.podLinks { // This makes node ports work on 127.0.0.1 too.
		changed, err := setSysctl(name, "route_localnet", "1")
		if err != nil {
			return err
		}
		if changed && !slices.Contains(p.Localnet, name) {
			p.Localnet = append(p.Localnet, name)
		}
	}
	return nil
}

// enableForwarding turns forwarding on for the pods' interfaces alone, so the
// machine does not become a router. On a bridge it also turns on hairpin mode,
// without which a pod cannot reach itself through its Service.
func (p *Proxy) enableForwarding(indexes map[int]bool) error {
	links, err := netlink.LinkList()
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return fmt.Errorf("list the network interfaces: %w", err)
	}
	var existing []string
	for _, link := range links {
		attributes := link.Attrs()
		existing = append(existing, attributes.Name)
		// Only a bridge or a veth leads to pods. Any other is the machine's own uplink.
		if indexes[attributes.Index] && (link.Type() == "bridge" || link.Type() == "veth") {
			if _, err := setSysctl(attributes.Name, "forwarding", "1"); err != nil {
				return err
			}
			if !slices.Contains(p.podLinks, attributes.Name) {
				p.podLinks = append(p.podLinks, attributes.Name)
			}
		}
		if indexes[attributes.MasterIndex] && link.Type() == "veth" {
			if err := netlink.LinkSetHairpin(link, true); err != nil && !errors.Is(err, unix.ENODEV) {
				return fmt.Errorf("turn on hairpin mode for %s: %w", attributes.Name, err)
			}
		}
	}
	if err == nil { // With a veth for each pod, the lists would otherwise grow for ever.
		gone := func(name string) bool { return !slices.Contains(existing, name) }
		p.podLinks = slices.DeleteFunc(p.podLinks, gone)
		p.Localnet = slices.DeleteFunc(p.Localnet, gone)
	}
	return nil
}

func (p *Proxy) resetLocalnet() error {
	for _, name := range p.Localnet {
		if _, err := setSysctl(name, "route_localnet", "0"); err != nil {
			return err
		}
	}
	p.Localnet = nil
	return nil
}

func sysctlPath(link, name string) string {
	return filepath.Join("/proc/sys/net/ipv4/conf", link, name)
}

// setSysctl sets one of an interface's settings. An interface that has gone is no error.
func setSysctl(link, name, value string) (changed bool, err error) {
	old, err := os.ReadFile(sysctlPath(link, name))
	changed = err == nil && strings.TrimSpace(string(old)) != value
	if changed {
		err = os.WriteFile(sysctlPath(link, name), []byte(value), 0)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return changed, err
}

// ForwardsForOthers reports whether other machines can reach node ports. That
// takes IP forwarding on every interface, which the proxy leaves to the operator.
func ForwardsForOthers() bool {
	value, _ := os.ReadFile(sysctlPath("all", "forwarding")) // Unreadable counts as off.
	return strings.TrimSpace(string(value)) == "1"
}
