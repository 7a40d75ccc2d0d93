package lab

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// clusterNetwork is what a cluster's network plugin would put on a node. It has what Services and host ports need.
const clusterNetwork = `{"cniVersion": "1.0.0", "name": "lab", "plugins": [
  {"type": "bridge", "bridge": "pods", "isDefaultGateway": true, "hairpinMode": true, "ipam": {"type": "host-local", "subnet": %q}},
  {"type": "portmap", "capabilities": {"portMappings": true}}]}`

// Machine starts a further throw-away host on the lab's network, with a runtime
// but no agent yet: kubeadm starts that, through a stand-in for systemctl. The
// agent is the program "deckhand" or "kubelet". Of the result, use the methods
// that run programs and write files. Its pods can reach those of the other machines.
func (l *Lab) Machine(name, agent string) *Lab {
	l.t.Helper()
	number, mark, scripts := len(l.machines)+2, "machine-"+name, filepath.Join(checkout(), "test/lab")
	m := &Lab{t: l.t, address: fmt.Sprintf("10.99.0.%d", number), podSubnet: fmt.Sprintf("10.%d.0.0/16", 100+number)}
	l.Spawn(scripts+"/isolate", scripts+"/boot", mark, name, agent)
	var pid string
	l.Until("machine "+name, func() bool {
		all, _ := filepath.Glob("/proc/[0-9]*/cmdline")
		for _, path := range all {
			if text, _ := os.ReadFile(path); strings.HasPrefix(string(text), mark+"\x00") {
				pid = filepath.Base(filepath.Dir(path))
			}
		}
		return pid != ""
	})
	m.root, m.enter = "/proc/"+pid+"/root", []string{"nsenter", "--all", "--target=" + pid, scripts + "/enter"}
	link := fmt.Sprintf("to%d", number)
	l.Do("ip", "link", "add", link, "up", "master", "uplink", "type", "veth", "peer", "name", "uplink", "netns", pid)
	m.Do("ip", "link", "set", "uplink", "up")
	m.Do("ip", "address", "add", m.address+"/24", "dev", "uplink")
	m.Do("ip", "route", "add", "default", "via", NodeIP)
	l.t.Cleanup(func() {
		if text, _ := os.ReadFile(m.root + "/var/log/agent.log"); l.t.Failed() {
			l.t.Logf("%s on %s:\n%s", agent, name, text[max(0, len(text)-4000):])
		}
	})
	l.routeTo(m)
	for _, other := range l.machines {
		other.routeTo(m)
		m.routeTo(other)
	}
	l.machines = append(l.machines, m)
	if l.bundled {
		m.Write("/etc/cni/net.d/lab.conflist", fmt.Sprintf(clusterNetwork, m.podSubnet))
		m.startBundledRuntime(append([]string{"--cni-conf-dir=/etc/cni/net.d"}, l.runtimeFlags...)...)
	} else {
		m.startContainerd(m.podSubnet)
	}
	return m
}

func (l *Lab) routeTo(machine *Lab) {
	l.t.Helper()
	l.Do("ip", "route", "add", machine.podSubnet, "via", machine.address)
}

// Join runs kubeadm join on a machine. Its checks only warn, since they ask for
// a whole host's kernel modules and services.
func (l *Lab) Join(machine *Lab) {
	l.t.Helper()
	command := l.Do("kubeadm", "token", "create", "--print-join-command", "--kubeconfig="+adminConfig)
	machine.Do(append(strings.Fields(command), "--ignore-preflight-errors=all", "--cri-socket="+RuntimeEndpoint)...)
}
