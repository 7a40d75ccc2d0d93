//go:build conformance

// Package conformance runs Kubernetes' own end-to-end suite, unchanged, on a cluster of two nodes,
// and cri-tools' suite on the bundled runtime.
// docs/developers/testing.md lists the environment variables that steer it.
package conformance

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"deckhand/test/lab"
)

const (
	// imageHost is the registry that the suite's images name.
	imageHost = "registry.k8s.io"
	// mirror is where the nodes get them from.
	mirror = lab.NodeIP + ":5000"

	// The test runs twice, outside the lab and then in it. The first run sets one of these for the second.
	relayVariable  = "DECKHAND_CONFORMANCE_RELAY"
	layersVariable = "DECKHAND_CONFORMANCE_LAYERS"
)

// dnsService leads to a CoreDNS on the lab's own host, from the address that kubeadm gives to nodes.
const dnsService = `
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec: {clusterIP: 10.96.0.10, ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kube-dns, namespace: kube-system, labels: {kubernetes.io/service-name: kube-dns}}
addressType: IPv4
endpoints: [{addresses: [` + lab.NodeIP + `]}]
ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53}]
`

func TestKubernetesOwnSuite(t *testing.T) {
	run := readSettings(t)
	outside := os.Getenv(relayVariable)+os.Getenv(layersVariable) == ""
	if outside {
		check(t, os.MkdirAll(run.out, 0o750))
		for _, name := range []string{reportFile, resultsFile} { // An earlier run's must not pass for this one's.
			check(t, os.RemoveAll(filepath.Join(run.out, name)))
		}
		chooseImages(t, run.release)
		t.Logf("To watch the tests, follow %s/suite.log.", run.out)
	}
	// The API server's host has no kube-proxy, so it calls webhooks at their pods' addresses.
	flags := []string{"--enable-aggregator-routing", "--requestheader-allowed-names=front-proxy-client", "--requestheader-extra-headers-prefix=X-Remote-Extra-"}
	handler, err := filepath.Abs("test-handler.toml")
	check(t, err)
	options := lab.Options{Cluster: true, Joinable: true, BundledRuntime: true, APIFlags: flags, RuntimeFlags: []string{"--overrides=" + handler}}
	lab.Run(t, options, func(l *lab.Lab) {
		defer l.Do("sh", "-c", `cat /var/log/kube-apiserver.*.log >"$0/apiserver.log"; tail -n +1 /var/log/deckhand-containerd.*.log >"$0/runtimes.log"`, run.out)
		registry, realImages := nodesRegistry(t, l)
		serve(t, "tcp", mirror, registry)
		startDNS(l)
		usePackagedPrograms(t)
		for _, name := range []string{"node1", "node2"} {
			addNode(t, l, name, run)
		}
		l.UntilSucceeds("kubectl", "wait", "--for=condition=Ready", "nodes", "--all")
		runSuite(t, l, run, realImages)
	})
	if outside {
		judge(t, run.out)
	}
}

// chooseImages prepares the real images if their registry answers, and else the stand-ins.
func chooseImages(t *testing.T, release string) {
	if address := cmp.Or(os.Getenv("REGISTRY"), "https://"+imageHost); address != "none" {
		registry, err := url.Parse(address)
		if err != nil || registry.Host == "" {
			t.Fatalf("REGISTRY is %q; give a URL such as https://%s, or none", address, imageHost)
		}
		if err = reach(registry); err == nil {
			t.Logf("Using the real images, from %s.", registry.Redacted())
			t.Setenv(relayVariable, relayOutside(t, registry))
			return
		}
		t.Logf("There is no registry: %v", err)
	}
	t.Log("Using stand-ins for the images.")
	t.Setenv(layersVariable, buildLayers(t, release))
}

// nodesRegistry serves what chooseImages has prepared.
func nodesRegistry(t *testing.T, l *lab.Lab) (registry http.Handler, realImages bool) {
	if socket := os.Getenv(relayVariable); socket != "" {
		return relayInside(socket), true
	}
	return standInRegistry(t, standInsFor(strings.Fields(l.Do("e2e.test", "--list-images"))), os.Getenv(layersVariable)), false
}

// usePackagedPrograms makes the nodes run the agent, the runtime and its plugins from the tree that the packages hold.
func usePackagedPrograms(t *testing.T) {
	stage, err := filepath.Abs("../../bin/stage")
	check(t, err)
	_, err = os.Stat(stage + "/bin/deckhand")
	check(t, err)
	t.Setenv("PATH", stage+"/bin:"+stage+"/lib/deckhand:"+os.Getenv("PATH"))
}

func startDNS(l *lab.Lab) {
	l.Write("/run/Corefile", ".:53 {\n kubernetes cluster.local in-addr.arpa {\n  kubeconfig "+os.Getenv("KUBECONFIG")+"\n  pods insecure\n }\n}\n")
	l.Spawn("coredns", "-conf=/run/Corefile")
	l.Apply(dnsService)
}

func addNode(t *testing.T, l *lab.Lab, name string, run settings) {
	machine := l.Machine(name, run.agent)
	machine.Write(lab.Registries+"/"+imageHost+"/hosts.toml", fmt.Sprintf("server = %q\n", "http://"+mirror))
	log := filepath.Join(run.out, name+".log")
	check(t, os.WriteFile(log, nil, 0o600))
	machine.Do("ln", "-s", log, "/var/log/agent.log")
	l.Join(machine)

	machine.Write("/run/proxy.conf", l.Kubectl("config", "view", "--raw"))
	// The zeros keep it from changing settings that belong to the whole kernel.
	machine.Spawn("kube-proxy", "--kubeconfig=/run/proxy.conf", "--proxy-mode=nftables", "--conntrack-max-per-core=0", "--conntrack-min=0",
		"--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0")
	machine.UntilSucceeds("busybox", "wget", "-qO-", "http://127.0.0.1:10256/healthz")
}
