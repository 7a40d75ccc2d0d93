package lab

import (
	"archive/tar"
	"bytes"
	"cmp"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
)

const containerdConfig = `version = 3
imports = []
[plugins.'io.containerd.cri.v1.images'.pinned_images]
sandbox = '` + Image + `'
[plugins.'io.containerd.cri.v1.runtime']
# Both let it work on a restricted host.
restrict_oom_score_adj = true
disable_hugetlb_controller = true
[plugins.'io.containerd.cri.v1.runtime'.cni]
conf_dir = '/run/cni'
use_internal_loopback = true
bin_dirs = [%q, '/opt/cni/bin', '/usr/lib/cni', '/usr/libexec/cni']
`

const network = `{"cniVersion": "1.0.0", "name": "lab", "plugins": [
  {"type": "bridge", "bridge": "pods", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": %q}}]}`

func (l *Lab) startContainerd(podSubnet string) {
	l.Write("/run/cni/lab.conflist", fmt.Sprintf(network, podSubnet))
	l.Write("/run/containerd.toml", fmt.Sprintf(containerdConfig, cmp.Or(os.Getenv("CNI_PATH"), checkout()+"/bin/cni")))
	l.Containerd = l.Spawn("containerd", "--config=/run/containerd.toml")
	l.UntilSucceeds("ctr", "--connect-timeout=1s", "version")
	l.Write("/run/image.tar", string(l.busyboxImage()))
	l.Do("ctr", "--namespace=k8s.io", "images", "import", "--local", "/run/image.tar")
}

// An entry of an archive is a folder if its name ends in a slash, and a link if it has a target.
type entry struct {
	name, target string
	data         []byte
}

func (l *Lab) archive(entries ...entry) []byte {
	var buffer bytes.Buffer
	w := tar.NewWriter(&buffer)
	for _, e := range entries {
		header := &tar.Header{Name: e.name, Linkname: e.target, Mode: 0o755, Size: int64(len(e.data))}
		if e.target != "" {
			header.Typeflag = tar.TypeSymlink
		}
		l.must(w.WriteHeader(header))
		_, err := w.Write(e.data)
		l.must(err)
	}
	l.must(w.Close())
	return buffer.Bytes()
}

func (l *Lab) busyboxImage() []byte {
	path, err := exec.LookPath("busybox")
	l.must(err)
	program, err := os.ReadFile(path)
	l.must(err)
	files := []entry{{name: "bin/"}, {name: "etc/"}, {name: "tmp/"}, {name: "bin/busybox", data: program}}
	for _, applet := range strings.Fields(l.Do(path, "--list")) {
		if applet != "busybox" {
			files = append(files, entry{name: "bin/" + applet, target: "busybox"})
		}
	}
	layer := l.archive(files...)
	config := fmt.Appendf(nil, `{"os": "linux", "architecture": %q, "rootfs": {"type": "layers", "diff_ids": ["sha256:%x"]},
		"config": {"Env": ["PATH=/bin"], "Cmd": ["sh", "-c", "trap exit TERM; sleep 86400 & wait"]}}`, runtime.GOARCH, sha256.Sum256(layer))
	manifest := fmt.Appendf(nil, `[{"RepoTags": [%q], "Config": "config", "Layers": ["layer"]}]`, Image)
	return l.archive(entry{name: "layer", data: layer}, entry{name: "config", data: config}, entry{name: "manifest.json", data: manifest})
}
