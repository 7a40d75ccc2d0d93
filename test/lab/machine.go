package lab

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// Machine starts a further throw-away host on the lab's network, with a runtime
// but no agent yet: kubeadm starts that, through a stand-in for systemctl. The
// agent is the program "deckhand" or "kubelet". Of the result, use the methods
// that run programs and write files.
func (l *Lab) Machine(name, agent string) *Lab {
	l.t.Helper()
	l.machines++
	number, mark, scripts := l.machines+1, "machine-"+name, filepath.Join(checkout(), "test/lab")
	l.Spawn(scripts+"/isolate", scripts+"/boot", mark, name, fmt.Sprintf("10.99.0.%d", number), agent)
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
	m := &Lab{t: l.t, root: "/proc/" + pid + "/root", enter: []string{"nsenter", "--all", "--target=" + pid, scripts + "/enter"}}
	link := fmt.Sprintf("to%d", number)
	l.Do("ip", "link", "add", link, "up", "master", "uplink", "type", "veth", "peer", "name", "wire", "netns", pid)
	m.Do("ip", "link", "set", "wire", "up", "master", "uplink")
	l.t.Cleanup(func() {
		if text, _ := os.ReadFile(m.root + "/var/log/agent.log"); l.t.Failed() {
			l.t.Logf("%s on %s:\n%s", agent, name, text[max(0, len(text)-4000):])
		}
	})
	m.startContainerd(fmt.Sprintf("10.%d.0.0/16", 100+number))
	return m
}

// Join runs kubeadm join on a machine. Its checks only warn, since they ask for
// a whole host's kernel modules and services.
func (l *Lab) Join(machine *Lab) {
	l.t.Helper()
	command := l.Do("kubeadm", "token", "create", "--print-join-command", "--kubeconfig="+adminConfig)
	machine.Do(append(strings.Fields(command), "--ignore-preflight-errors=all", "--cri-socket="+RuntimeEndpoint)...)
}
