//go:build root

package e2e

import (
	"fmt"
	"net"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"deckhand/test/lab"
)

// backend runs a pod of the app "web" that answers HTTP with its name, and is ready until /tmp/unready exists.
func backend(l *lab.Lab, name string) {
	script := fmt.Sprintf("trap exit TERM; echo %s >/tmp/index.html; httpd -f -p 8080 -h /tmp & wait", name)
	l.Static(name, fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: %s, labels: {app: web}}, spec: {hostname: %[1]s, subdomain: peers,
  containers: [{name: c, image: %q, command: [sh, -c, %q], ports: [{name: http, containerPort: 8080}],
    readinessProbe: {exec: {command: [test, "!", -e, /tmp/unready]}, periodSeconds: 1, failureThreshold: 1, timeoutSeconds: 20}}]}}`, name, lab.Image, script))
}

const webServices = `
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {type: LoadBalancer, selector: {app: web}, ports: [{port: 80, targetPort: http, nodePort: 30080}]}
---
apiVersion: v1
kind: Service
metadata: {name: peers}
spec: {clusterIP: None, selector: {app: web}}
---
apiVersion: v1
kind: Service
metadata: {name: alias}
spec: {type: ExternalName, externalName: web.default.svc.cluster.local}
`

// answers returns which pods answer twenty requests from inside a pod.
func answers(l *lab.Lab, from *v1.Pod, url string) string {
	return strings.Join(strings.Fields(l.Exec(from, "for i in $(seq 20); do timeout 10 wget -qO- "+url+" 2>/dev/null || echo none; done | sort -u")), " ")
}

// addNeighbour makes another machine on the node's network, and returns a command prefix that runs there.
func addNeighbour(l *lab.Lab) []string {
	l.Do("sh", "-ec", `ip netns add neighbour; ip link add cable master uplink up type veth peer name eth0 netns neighbour
		ip -n neighbour address add 10.99.0.2/24 dev eth0; ip -n neighbour link set eth0 up; ip -n neighbour route add default via `+lab.NodeIP)
	return []string{"ip", "netns", "exec", "neighbour"}
}

func TestAServiceReachesItsReadyPodsFromEverywhere(t *testing.T) {
	lab.Run(t, lab.Options{}, func(l *lab.Lab) {
		expect := func(what, got, want string) {
			t.Helper()
			if strings.TrimSpace(got) != want {
				t.Errorf("%s: got %q, want %q", what, got, want)
			}
		}
		l.Do("iptables", "-P", "FORWARD", "DROP") // As Docker does.
		l.Static("services", webServices)
		l.UntilSucceeds("nft", "list", "table", "ip", "deckhand_10_215_0_0")
		backend(l, "a")
		backend(l, "b")
		a, b := l.Ready("a"), l.Ready("b")
		l.Until("both pods to answer", func() bool { return answers(l, a, "http://web/") == "a b" })
		expect("an ExternalName", answers(l, a, "http://alias/"), "a b")
		expect("a headless Service's pod", answers(l, a, "http://b.peers:8080/"), "b")
		expect("the node port, from a pod", answers(l, a, "http://"+lab.NodeIP+":30080/"), "a b")

		l.Exec(a, "touch /tmp/unready")
		l.Until("the unready pod to leave", func() bool { return answers(l, b, "http://web/") == "b" })
		clusterIP := l.Exec(b, "echo $WEB_SERVICE_HOST")
		for _, host := range []string{clusterIP, lab.NodeIP, lab.NodeIP + ":30080", "127.0.0.1"} {
			body, err := l.Get("http://" + host + "/")
			expect(fmt.Sprintf("from the machine, %s (%v)", host, err), string(body), "b")
		}
		outside := addNeighbour(l)
		expect("from another machine", l.Do(append(outside, "busybox", "wget", "-qO-", "http://"+lab.NodeIP+"/")...), "b")
		if output, _ := l.Try(append(outside, "busybox", "nslookup", "-timeout=1", "web.default.svc.cluster.local", "10.215.0.10")...); strings.Contains(output, clusterIP) {
			t.Errorf("the DNS server answers another machine:\n%s", output)
		}

		l.Agent.Kill()
		body, _ := l.Get("http://" + clusterIP + "/")
		expect("while the agent is down", string(body), "b")
		late := make(chan string)
		go func() {
			output, err := l.Try("ctr", "--namespace=k8s.io", "task", "exec", "--exec-id=late", containerOf(a), "sh", "-c", "touch /tmp/asking; wget -qO- http://web/")
			late <- fmt.Sprint(strings.TrimSpace(output), " ", err)
		}()
		l.UntilSucceeds("ctr", "--namespace=k8s.io", "task", "exec", "--exec-id=check", containerOf(a), "test", "-e", "/tmp/asking")
		l.Agent.Start()
		expect("a lookup that began while the agent was down", <-late, "b <nil>")

		l.Exec(b, "touch /tmp/unready")
		l.Until("a Service with no ready pod to refuse", func() bool {
			return strings.Contains(l.Exec(a, "timeout 5 wget -qO- http://web/ 2>&1 || true"), "refused")
		})

		l.Do("rm", lab.Manifests+"/services.yaml", lab.Manifests+"/a.yaml", lab.Manifests+"/b.yaml")
		l.Until("the machine to be as it was", func() bool {
			return !strings.Contains(l.Do("sh", "-c", "nft list ruleset; iptables -S; ip address; ip route"), "10.215.") &&
				!strings.Contains(l.Do("sh", "-c", "cat /proc/sys/net/ipv4/conf/*/route_localnet"), "1")
		})
	})
}

func TestAServiceTakesNoPortFromAProgramOnTheMachine(t *testing.T) {
	lab.Run(t, lab.Options{}, func(l *lab.Lab) {
		program, err := net.Listen("tcp", ":80")
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = program.Close() }()
		l.Static("services", webServices)
		backend(l, "a")
		l.Until("the node port", func() bool {
			_, err := l.Get("http://" + lab.NodeIP + ":30080/")
			return err == nil
		})
		if rules := l.Do("nft", "list", "chain", "ip", "deckhand_10_215_0_0", "node-ports"); strings.Contains(rules, "dport 80 ") {
			t.Errorf("port 80 was taken from the program:\n%s", rules)
		}
	})
}

func TestPodsKeepANameServerWhenANetworkOverlapsTheServices(t *testing.T) {
	lab.Run(t, lab.Options{}, func(l *lab.Lab) {
		l.Static("services", webServices)
		l.UntilSucceeds("nft", "list", "table", "ip", "deckhand_10_215_0_0")
		backend(l, "a")
		a := l.Ready("a")
		l.Until("the pod to answer", func() bool { return answers(l, a, "http://web/") == "a" })

		l.Agent.Stop()
		l.Do("ip", "address", "add", "10.215.9.9/16", "dev", "uplink") // As a VPN might.
		l.Agent.Start()
		l.Until("the running pod's lookups", func() bool { return strings.Contains(l.Exec(a, "timeout 5 wget -qO- http://web/ || true"), "a") })
		backend(l, "b")
		if resolver := l.Exec(l.Ready("b"), "cat /etc/resolv.conf"); strings.Contains(resolver, "10.215.0.10") {
			t.Errorf("a new pod got a server that may be out of reach:\n%s", resolver)
		}
	})
}

func TestBarePodsGetNoRuleAndNoAddress(t *testing.T) {
	lab.Run(t, lab.Options{}, func(l *lab.Lab) {
		backend(l, "a")
		resolver := l.Exec(l.Ready("a"), "cat /etc/resolv.conf")
		if all := resolver + l.Do("sh", "-c", "nft list ruleset; ip address; ip route; ss -lntu"); strings.Contains(all, "10.215.") {
			t.Errorf("a folder of bare Pods changed the machine:\n%s", all)
		}
	})
}
