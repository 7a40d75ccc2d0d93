//go:build conformance

package conformance

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"deckhand/test/lab"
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

// runOnCluster runs the end-to-end suite on a control plane and two nodes that kubeadm joins.
func runOnCluster(t *testing.T, options lab.Options, run settings) {
	options.Cluster, options.Joinable = true, true
	// The API server's host has no kube-proxy, so it calls webhooks at their pods' addresses.
	options.APIFlags = []string{"--enable-aggregator-routing", "--requestheader-allowed-names=front-proxy-client", "--requestheader-extra-headers-prefix=X-Remote-Extra-"}
	lab.Run(t, options, func(l *lab.Lab) {
		defer l.Do("sh", "-c", `cat /var/log/kube-apiserver.*.log >"$0/apiserver.log"; tail -n +1 /var/log/deckhand-containerd.*.log >"$0/runtimes.log"`, run.out)
		realImages := serveImages(t, l, run.suite)
		startDNS(l)
		usePackagedPrograms(t)
		for _, name := range []string{"node1", "node2"} {
			addNode(t, l, name, run)
		}
		l.UntilSucceeds("kubectl", "wait", "--for=condition=Ready", "nodes", "--all")
		nodes := l.Kubectl("get", "nodes", "--output=custom-columns=NODE:.metadata.name,AGENT:.status.nodeInfo.kubeletVersion,RUNTIME:.status.nodeInfo.containerRuntimeVersion")
		suite, err := exec.LookPath(run.suite)
		check(t, err)
		runSuite(t, run, realImages, nodes, suite, "--provider=skeleton", "--num-nodes=2", "--disable-log-dump", "--kubeconfig="+os.Getenv("KUBECONFIG"))
	})
}

func startDNS(l *lab.Lab) {
	l.Write("/run/Corefile", ".:53 {\n kubernetes cluster.local in-addr.arpa {\n  kubeconfig "+os.Getenv("KUBECONFIG")+"\n  pods insecure\n }\n}\n")
	l.Spawn("coredns", "-conf=/run/Corefile")
	l.Apply(dnsService)
}

func addNode(t *testing.T, l *lab.Lab, name string, run settings) {
	machine := l.Machine(name, run.agent)
	pullFromMirror(machine)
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
