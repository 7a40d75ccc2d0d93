//go:build vm

package vm

import (
	"os"
	"strings"
	"testing"
	"time"
)

const (
	// The server drops every packet, as one does that has lost its power.
	silenceServer = "nft 'add table inet outage; add chain inet outage in {type filter hook input priority 0;}; add rule inet outage in tcp dport 2049 drop'"
	restoreServer = "nft delete table inet outage"
)

func nfsMounts(t *testing.T) int {
	table, err := os.ReadFile("/proc/self/mountinfo")
	must(t, err)
	return strings.Count(string(table), "kubernetes.io~nfs") + strings.Count(string(table), "volume-subpaths")
}

func TestNFS(t *testing.T) {
	shell(t, `mkdir -p /srv/export/part /srv/alone
		echo '/srv/export 10.77.0.1(rw,no_root_squash,no_subtree_check)' >/etc/exports
		echo '/srv/alone 10.77.0.1(rw,no_root_squash,no_subtree_check,fsid=7)' >>/etc/exports # To the client, another file system.
		systemctl restart nfs-server`)
	g := startPlain(t, "")
	add := func(name, ofVolume, ofMount string) {
		addStatic(t, name, "volumes: [{name: data, nfs: {server: 10.77.0.1, path: /srv/export, "+ofVolume+"}}]",
			"volumeMounts: [{name: data, mountPath: /data, "+ofMount+"}]")
	}
	remove := func(t *testing.T, name string) (uid string) {
		uid = string(g.pod(t, name).UID)
		g.remove(t, name)
		return uid
	}
	awaitGone := func(t *testing.T, uids ...string) {
		for _, uid := range uids {
			awaitOutput(t, "ls /var/lib/kubelet/pods | grep -q "+uid+" || echo gone", "gone")
		}
	}
	step(t, "pods share an export", func(t *testing.T) {
		add("writer", "", "")
		add("reader", "readOnly: true", "")
		add("part", "", "subPath: part")
		g.expectInside(t, "writer", "echo stored >/data/part/file && echo written", "written")
		g.expectInside(t, "reader", "cat /data/part/file", "stored")
		g.expectInside(t, "reader", "touch /data/other", "Read-only file system")
		g.expectInside(t, "part", "cat /data/file", "stored")
		for _, name := range []string{"left", "right"} {
			addStatic(t, name, "volumes: [{name: data, nfs: {server: 10.77.0.1, path: /srv/alone}}]", "volumeMounts: [{name: data, mountPath: /data}]")
			g.expectInside(t, name, "ls /data && echo listed", "listed")
		}
	})
	before := g.containers(t)
	step(t, "without the server, the agent answers, restarts and runs other pods", func(t *testing.T) {
		shell(t, silenceServer)
		add("late", "", "")
		time.Sleep(time.Minute) // The client's cached attributes expire.
		for _, name := range []string{"other", "another"} {
			shell(t, "for path in stats/summary metrics metrics/cadvisor; do curl -fsS -m 30 -o /dev/null 127.0.0.1:10255/$path; done; curl -fsS 127.0.0.1:10248/healthz")
			addStatic(t, name, "", "")
			before[name] = g.running(t, name)
			g.startAgent(t)
			g.expectSame(t, before)
		}
		t.Log(awaitOutput(t, "deckhand why late", `"data"`))
	})
	step(t, "without the server, all pods of an export can be removed", func(t *testing.T) {
		awaitGone(t, remove(t, "left"), remove(t, "right"))
	})
	var leaving []string
	step(t, "without the server, a pod is removed beside one that writes", func(t *testing.T) {
		g.expectInside(t, "writer", "(echo kept >/data/in-flight) </dev/null >/dev/null 2>&1 & echo begun", "begun")
		leaving = []string{remove(t, "reader"), remove(t, "part")}
		time.Sleep(2 * time.Minute) // Long enough for an unmount to be forced, which would fail the write.
	})
	step(t, "with the server back, all goes on and nothing is lost", func(t *testing.T) {
		shell(t, restoreServer)
		awaitGone(t, leaving...)
		awaitOutput(t, "cat /srv/export/in-flight", "kept")
		g.expectInside(t, "writer", "cat /data/part/file", "stored")
		g.expectInside(t, "late", "cat /data/part/file", "stored")
		if g.containers(t)["writer"] != before["writer"] {
			t.Error("writer was restarted")
		}
		awaitGone(t, remove(t, "writer"), remove(t, "late"))
		if left, text := nfsMounts(t), shell(t, "cat /srv/export/part/file"); left != 0 || text != "stored" {
			t.Errorf("%d mounts are left, and the file holds %q", left, text)
		}
	})
}
