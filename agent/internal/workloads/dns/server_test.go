package dns

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"
	v1 "k8s.io/api/core/v1"
)

func service(name, clusterIP, externalName string, endpoints ...Endpoint) Service {
	s := &v1.Service{Spec: v1.ServiceSpec{ClusterIP: clusterIP, ExternalName: externalName, Ports: []v1.ServicePort{{Name: "sql", Port: 5432, Protocol: v1.ProtocolTCP}}}}
	s.Namespace, s.Name = "shop", name
	if externalName != "" {
		s.Spec.Type = v1.ServiceTypeExternalName
	}
	return Service{s, endpoints}
}

// upstream answers every query with 192.0.2.1, and returns its address.
func upstream(t *testing.T) string {
	packets, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = packets.Close() })
	go func() {
		_ = dns.ActivateAndServe(nil, packets, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
			reply := new(dns.Msg).SetReply(query)
			reply.Answer = []dns.RR{address(query.Question[0].Name, netip.MustParseAddr("192.0.2.1"))}
			_ = w.WriteMsg(reply)
		}))
	}()
	return packets.LocalAddr().String()
}

func TestAnswers(t *testing.T) {
	machine := upstream(t)
	server := &Server{Upstreams: func() ([]string, error) { return []string{machine}, nil }}
	server.SetZone(NewZone("cluster.local", []Service{
		service("db", "10.215.0.20", ""),
		service("peers", v1.ClusterIPNone, "",
			Endpoint{Address: netip.MustParseAddr("10.0.0.1"), Hostname: "db-0", Ports: []uint16{15432}},
			Endpoint{Address: netip.MustParseAddr("10.0.0.2"), Ports: []uint16{15432}}),
		service("empty", v1.ClusterIPNone, ""),
		service("mail", "", "smtp.example.com"), service("alias", "", "db.shop.svc.cluster.local"), service("loop", "", "loop.shop.svc.cluster.local"),
	}))
	for question, want := range map[string]string{
		"A db.shop.svc.cluster.local":                "NOERROR 10.215.0.20",
		"A DB.Shop.svc.cluster.local":                "NOERROR 10.215.0.20",
		"AAAA db.shop.svc.cluster.local":             "NOERROR",
		"A db.other.svc.cluster.local":               "NXDOMAIN",
		"A shop.svc.cluster.local":                   "NOERROR",
		"SRV _sql._tcp.db.shop.svc.cluster.local":    "NOERROR 0 100 5432 db.shop.svc.cluster.local.",
		"PTR 20.0.215.10.in-addr.arpa":               "NOERROR db.shop.svc.cluster.local.",
		"A peers.shop.svc.cluster.local":             "NOERROR 10.0.0.1, 10.0.0.2",
		"A db-0.peers.shop.svc.cluster.local":        "NOERROR 10.0.0.1",
		"PTR 1.0.0.10.in-addr.arpa":                  "NOERROR db-0.peers.shop.svc.cluster.local.",
		"SRV _sql._tcp.peers.shop.svc.cluster.local": "NOERROR 0 100 15432 10-0-0-2.peers.shop.svc.cluster.local., 0 100 15432 db-0.peers.shop.svc.cluster.local.",
		"A empty.shop.svc.cluster.local":             "NXDOMAIN",
		"A 10-0-0-9.shop.pod.cluster.local":          "NOERROR 10.0.0.9",
		"A mail.shop.svc.cluster.local":              "NOERROR 192.0.2.1, smtp.example.com.",
		"A alias.shop.svc.cluster.local":             "NOERROR 10.215.0.20, db.shop.svc.cluster.local.",
		"A example.com":                              "NOERROR 192.0.2.1",
	} {
		kind, name, _ := strings.Cut(question, " ")
		reply := server.answer(t.Context(), "udp", new(dns.Msg).SetQuestion(name+".", dns.StringToType[kind]), maxAliases)
		var data []string
		for _, record := range reply.Answer {
			data = append(data, strings.TrimPrefix(record.String(), record.Header().String()))
		}
		slices.Sort(data)
		if got := strings.TrimSpace(fmt.Sprint(dns.RcodeToString[reply.Rcode], " ", strings.Join(data, ", "))); got != want {
			t.Errorf("%s: got %q, want %q", question, got, want)
		}
	}
	if reply := server.answer(t.Context(), "udp", new(dns.Msg).SetQuestion("loop.shop.svc.cluster.local.", dns.TypeA), maxAliases); reply.Rcode != dns.RcodeServerFailure {
		t.Errorf("an alias of itself: %s", dns.RcodeToString[reply.Rcode])
	}
}

// A recorder is the connection of a client on loopback.
type recorder struct {
	dns.ResponseWriter
	replies []*dns.Msg
}

func (*recorder) RemoteAddr() net.Addr { return &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 1} }

func (r *recorder) WriteMsg(reply *dns.Msg) error {
	r.replies = append(r.replies, reply)
	return nil
}

func FuzzEveryQueryGetsOneReply(f *testing.F) {
	whole, err := new(dns.Msg).SetQuestion("db.shop.svc.cluster.local.", dns.TypeA).SetEdns0(1, false).Pack()
	if err != nil {
		f.Fatal(err)
	}
	for length := range len(whole) + 1 { // One is a header alone, which claims a question.
		f.Add(whole[:length])
	}
	server := &Server{IsClient: func(netip.Addr) bool { return true }, Upstreams: func() ([]string, error) { return nil, nil }}
	server.SetZone(NewZone("cluster.local", []Service{service("db", "10.215.0.20", ""), service("alias", "", "db.shop.svc.cluster.local")}))
	f.Fuzz(func(t *testing.T, packet []byte) {
		query, client := new(dns.Msg), new(recorder)
		if query.Unpack(packet) != nil {
			return // The library answers it.
		}
		server.serve(t.Context(), client, query)
		if len(client.replies) != 1 || (client.replies[0].Rcode == dns.RcodeFormatError) != (len(query.Question) != 1) {
			t.Errorf("the replies to %v are %v", query, client.replies)
		}
	})
}
