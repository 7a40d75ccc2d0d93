package worker

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/agent/internal/logs"
	"deckhand/agent/internal/podstate"
	"deckhand/internal/rmtree"
)

const (
	maxEnvFile = 1 << 20
	// What a termination message takes from its file, or else from the log.
	messageBytes, messageLogLines, messageLogBytes = 4096, 80, 2048
)

func (f Folders) podDir(uid types.UID) string { return filepath.Join(f.PodsDir, string(uid)) }

func (f Folders) makePodDir(uid types.UID) error { return os.MkdirAll(f.podDir(uid), 0o750) }

// addOwnFiles makes and mounts a container's hosts file and termination log,
// and makes the folder of its logs.
func (t *task) addOwnFiles(c *v1.Container, config *api.ContainerConfig) error {
	if err := os.MkdirAll(filepath.Join(podstate.LogDir(t.LogsDir, t.pod), c.Name), 0o755); err != nil { // Log shippers read it.
		return err
	}
	if !slices.ContainsFunc(c.VolumeMounts, func(m v1.VolumeMount) bool { return filepath.Clean(m.MountPath) == "/etc/hosts" }) {
		hosts, err := t.writeHosts()
		if err != nil {
			return err
		}
		config.Mounts = append(config.Mounts, &api.Mount{ContainerPath: "/etc/hosts", HostPath: hosts, SelinuxRelabel: true})
	}
	if c.TerminationMessagePath == "" {
		return nil
	}
	message := filepath.Join(t.podDir(t.pod.UID), "containers", c.Name, fmt.Sprintf("%08x", rand.Uint32())) // It need only differ.
	if err := os.MkdirAll(filepath.Dir(message), 0o750); err != nil {
		return err
	}
	config.Mounts = append(config.Mounts, &api.Mount{ContainerPath: c.TerminationMessagePath, HostPath: message, SelinuxRelabel: true})
	return errors.Join(os.WriteFile(message, nil, 0o600), os.Chmod(message, 0o666)) // Any user of the container may write it.
}

// removeUnusedMessageFile follows a failed creation, unless that may yet succeed.
func (t *task) removeUnusedMessageFile(config *api.ContainerConfig, cause error) {
	if slices.Contains([]codes.Code{codes.DeadlineExceeded, codes.Canceled, codes.Unavailable}, status.Code(cause)) {
		return
	}
	for _, mount := range config.GetMounts() {
		if filepath.Dir(mount.GetHostPath()) == filepath.Join(t.podDir(t.pod.UID), "containers", t.Container) {
			_ = os.Remove(mount.GetHostPath()) // At worst it goes with the pod.
		}
	}
}

// writeHosts writes in place, and only for a change: running containers have
// this very file mounted.
func (t *task) writeHosts() (path string, err error) {
	var nodeHosts []byte
	if t.pod.Spec.HostNetwork {
		if nodeHosts, err = os.ReadFile(t.NodeHosts); err != nil && !errors.Is(err, os.ErrNotExist) {
			return "", err
		}
	}
	path, content := filepath.Join(t.podDir(t.pod.UID), "etc-hosts"), t.Spec.Hosts(t.pod, t.podIPs(), nodeHosts)
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, content) {
		return path, nil
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o644) // Any user of the container reads it.
	if err != nil {
		return "", err
	}
	_, err = f.Write(content)
	return path, errors.Join(err, f.Truncate(int64(len(content))), f.Chmod(0o644), f.Close())
}

// readEnvFile reads a file that a container wrote, so it follows no link out of
// the volume and waits on no pipe. A missing file is empty.
func readEnvFile(volumeDir, path string) ([]byte, error) {
	root, err := os.OpenRoot(volumeDir)
	if err != nil {
		return nil, err
	}
	defer func() { _ = root.Close() }()
	f, err := root.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > maxEnvFile {
		return nil, errors.Join(err, fmt.Errorf("it must be a plain file of at most %d MiB", maxEnvFile>>20))
	}
	return io.ReadAll(io.LimitReader(f, maxEnvFile))
}

// completeRun gives an exited run its termination message, which is read once.
func completeRun(run, before *podstate.Run) {
	if run.State != podstate.Exited {
		return
	}
	if before != nil && before.State == podstate.Exited && !before.Gone {
		run.Message = before.Message
		return
	}
	message := fileTail(run.TerminationFile)
	if message == "" && run.ExitCode != 0 && run.Annotations[podstate.AnnotationMessagePolicy] == string(v1.TerminationMessageFallbackToLogsOnError) {
		message, _ = logs.Tail(run.LogPath, messageLogLines, messageLogBytes) // With no log there is no message.
	}
	if run.Message != "" && message != "" {
		run.Message += ": "
	}
	run.Message += message
}

func fileTail(path string) string {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOFOLLOW, 0)
	if err != nil {
		return ""
	}
	defer func() { _ = f.Close() }()
	size, _ := f.Seek(0, io.SeekEnd)
	tail, _ := io.ReadAll(io.NewSectionReader(f, max(size-messageBytes, 0), messageBytes))
	return string(tail)
}

// lastLogged returns the highest attempt of a container that has a log.
func (f Folders) lastLogged(pod *v1.Pod, container string) (last uint32, found bool) {
	entries, _ := os.ReadDir(filepath.Join(podstate.LogDir(f.LogsDir, pod), container)) // Usually there is no folder.
	for _, entry := range entries {
		number, _, _ := strings.Cut(entry.Name(), ".log")
		if attempt, err := strconv.ParseUint(number, 10, 31); err == nil {
			last, found = max(last, uint32(attempt)), true
		}
	}
	return last, found
}

// logLink is named as log shippers expect, within the longest name of a file.
func (f Folders) logLink(pod *v1.Pod, container, id string) string {
	name := pod.Name + "_" + pod.Namespace + "_" + container + "-" + id
	return filepath.Join(f.LogLinksDir, name[:min(len(name), 255-len(".log"))]+".log")
}

func (f Folders) linkLog(pod *v1.Pod, container, id string, attempt uint32) error {
	log := filepath.Join(podstate.LogDir(f.LogsDir, pod), container, fmt.Sprintf("%d.log", attempt))
	if err := os.Symlink(log, f.logLink(pod, container, id)); !errors.Is(err, os.ErrExist) {
		return err
	}
	return nil
}

// removeRunFiles removes a run's logs, their link and its termination log. The
// paths come from the runtime, so only those within the pod's folders count.
func (f Folders) removeRunFiles(pod *v1.Pod, run *podstate.Run) error {
	paths := []string{f.logLink(pod, run.Name, run.ID)}
	if strings.HasPrefix(run.TerminationFile, filepath.Join(f.podDir(pod.UID), "containers")+"/") {
		paths = append(paths, run.TerminationFile)
	}
	if dir, live := filepath.Split(run.LogPath); strings.HasPrefix(dir, podstate.LogDir(f.LogsDir, pod)+"/") {
		entries, _ := os.ReadDir(dir) // It may be gone already.
		for _, entry := range entries {
			if strings.HasPrefix(entry.Name(), live) {
				paths = append(paths, dir+entry.Name())
			}
		}
	}
	var all error
	for _, path := range paths {
		if err := os.Remove(path); !errors.Is(err, os.ErrNotExist) {
			all = errors.Join(all, err)
		}
	}
	return all
}

// removeFiles takes the record last: while it is there, a restarted agent
// finishes the job.
func (t *task) removeFiles() error {
	logDir := podstate.LogDir(t.LogsDir, t.pod)
	links, _ := os.ReadDir(t.LogLinksDir) // With no folder there are no links.
	for _, link := range links {
		// A pod of the same name may have links too, and a long name is cut.
		if path := filepath.Join(t.LogLinksDir, link.Name()); strings.HasPrefix(link.Name(), t.pod.Name[:min(len(t.pod.Name), 200)]) {
			if target, _ := os.Readlink(path); strings.HasPrefix(target, logDir+"/") {
				_ = os.Remove(path) // At worst it dangles until the next collection.
			}
		}
	}
	if err := errors.Join(rmtree.Remove(logDir), t.Volumes.RemovePodDir(t.pod.UID)); err != nil {
		return err
	}
	t.awaitSave(t.agent)
	return t.Records.file(t.pod.UID).Remove()
}
