// Package dns answers pods' lookups on a node with no cluster, as CoreDNS does in
// one. It serves the names of Services from a [Zone], and forwards all other
// names to the machine's own name servers.
//
// A [Server] answers each query in a goroutine of its own. They share only the
// zone, which is replaced as a whole.
package dns

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"
)

const (
	// maxForwards bounds the queries that wait for another server. One more gets SERVFAIL.
	maxForwards = 512
	// forwardTimeout is how long each of the machine's name servers gets.
	forwardTimeout = 2 * time.Second
	// maxAliases bounds a chain of ExternalName Services, which may be a loop.
	maxAliases = 8
)

// A Server serves one zone over UDP and TCP.
type Server struct {
	// Upstreams returns the machine's name servers, each as HOST:PORT.
	Upstreams func() ([]string, error)
	// IsClient reports whether an address may ask. A neighbour on the machine's
	// network could reach the server too, and must not find an open resolver.
	IsClient func(netip.Addr) bool

	zone     atomic.Pointer[Zone]
	forwards atomic.Int32
}

// SetZone replaces the zone. Call it before Listen.
func (s *Server) SetZone(zone *Zone) { s.zone.Store(zone) }

// Listen starts to serve. stop returns once the server's goroutines have ended.
func (s *Server) Listen(ctx context.Context, address netip.AddrPort) (stop func(), err error) {
	packets, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(address))
	if err != nil {
		return nil, fmt.Errorf("serve DNS: %w", err)
	}
	streams, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(packets.LocalAddr().(*net.UDPAddr).AddrPort()))
	if err != nil {
		return nil, errors.Join(fmt.Errorf("serve DNS: %w", err), packets.Close())
	}
	ctx, cancel := context.WithCancel(ctx)
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) { s.serve(ctx, w, query) })
	var running sync.WaitGroup
	for _, server := range []*dns.Server{{PacketConn: packets, UDPSize: dns.DefaultMsgSize}, {Listener: streams}} {
		server.Handler = handler
		// Shutdown does nothing to a server that has not started yet.
		server.NotifyStartedFunc = func() { context.AfterFunc(ctx, func() { _ = server.Shutdown() }) }
		running.Go(func() { _ = server.ActivateAndServe() }) // It ends only when it is shut down.
	}
	return func() {
		cancel()
		running.Wait()
	}, nil
}

func (s *Server) serve(ctx context.Context, w dns.ResponseWriter, query *dns.Msg) {
	if len(query.Question) != 1 { // The library checks only the count that the header claims.
		_ = w.WriteMsg(new(dns.Msg).SetRcode(query, dns.RcodeFormatError))
		return
	}
	client, _ := netip.ParseAddrPort(w.RemoteAddr().String()) // An invalid one is no client.
	network := w.RemoteAddr().Network()
	reply := new(dns.Msg).SetRcode(query, dns.RcodeRefused)
	if s.IsClient(client.Addr().Unmap()) {
		reply = s.answer(ctx, network, query, maxAliases)
	}
	size := dns.MinMsgSize
	if options := query.IsEdns0(); options != nil {
		size = int(options.UDPSize())
		if reply.IsEdns0() == nil {
			reply.SetEdns0(dns.DefaultMsgSize, false)
		}
	}
	if network == "tcp" {
		size = dns.MaxMsgSize
	}
	reply.Truncate(size)
	_ = w.WriteMsg(reply) // The client asks again.
}

func (s *Server) answer(ctx context.Context, network string, query *dns.Msg, aliasesLeft int) *dns.Msg {
	zone := s.zone.Load()
	question := query.Question[0]
	records, exists := zone.lookUp(question.Name)
	if !exists && !zone.contains(question.Name) {
		return s.forward(ctx, network, query)
	}
	reply := new(dns.Msg).SetReply(query)
	reply.Authoritative, reply.RecursionAvailable = true, true
	if !exists {
		reply.Rcode = dns.RcodeNameError
	}
	for _, record := range records {
		if kind := record.Header().Rrtype; kind == question.Qtype || kind == dns.TypeCNAME || question.Qtype == dns.TypeANY {
			record = dns.Copy(record)
			record.Header().Name = question.Name // Some resolvers check that its case is kept.
			reply.Answer = append(reply.Answer, record)
		}
	}
	if len(reply.Answer) == 0 {
		reply.Ns = []dns.RR{zone.soa()}
		return reply
	}
	// Most clients take the first address, so the order spreads them over a headless Service's pods.
	rand.Shuffle(len(reply.Answer), func(i, j int) { reply.Answer[i], reply.Answer[j] = reply.Answer[j], reply.Answer[i] })
	alias, isAlias := reply.Answer[0].(*dns.CNAME)
	if !isAlias || question.Qtype == dns.TypeCNAME {
		return reply
	}
	if aliasesLeft == 0 {
		return new(dns.Msg).SetRcode(query, dns.RcodeServerFailure)
	}
	// A stub resolver does not follow an alias by itself.
	follow := query.Copy()
	follow.Question[0].Name = alias.Target
	target := s.answer(ctx, network, follow, aliasesLeft-1)
	reply.Answer = append(reply.Answer, target.Answer...)
	reply.Rcode, reply.Truncated = target.Rcode, target.Truncated
	return reply
}

// forward asks the machine's name servers in turn, over the client's own protocol.
func (s *Server) forward(ctx context.Context, network string, query *dns.Msg) *dns.Msg {
	failure := new(dns.Msg).SetRcode(query, dns.RcodeServerFailure)
	waiting := s.forwards.Add(1)
	defer s.forwards.Add(-1)
	upstreams, err := s.Upstreams()
	if err != nil || waiting > maxForwards {
		return failure
	}
	client := dns.Client{Net: network, Timeout: forwardTimeout}
	for _, upstream := range upstreams {
		reply, _, err := client.ExchangeContext(ctx, query, upstream)
		if err == nil && reply.Rcode != dns.RcodeServerFailure && reply.Rcode != dns.RcodeRefused {
			return reply
		}
	}
	return failure
}

// UpstreamsIn returns the name servers in a resolv.conf, apart from own, which would be a loop.
func UpstreamsIn(resolvConf string, own netip.Addr) ([]string, error) {
	config, err := dns.ClientConfigFromFile(resolvConf)
	if err != nil {
		return nil, err
	}
	var upstreams []string
	for _, server := range config.Servers {
		if server != own.String() {
			upstreams = append(upstreams, net.JoinHostPort(server, config.Port))
		}
	}
	return upstreams, nil
}
