package switchover

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/agent/internal/cli/doctor"
	"deckhand/agent/internal/config"
	"deckhand/agent/internal/pod/manifest"
	"deckhand/agent/internal/pod/source"
	"deckhand/agent/internal/podstate"
	"deckhand/internal/atomicfile"
)

// A Pin writes a running static pod's UID into its manifest. The kubelet then takes that UID
// instead of computing one, and adopts the pod.
type Pin struct {
	File string
	UID  types.UID
}

// edit returns the file that the manifest's links lead to, and its new text.
func (p Pin) edit() (target string, text []byte, err error) {
	if target, err = filepath.EvalSymlinks(p.File); err != nil {
		return "", nil, err
	}
	if err := unix.Access(filepath.Dir(target), unix.W_OK); err != nil {
		return "", nil, fmt.Errorf("%s: %w", filepath.Dir(target), err)
	}
	if text, err = os.ReadFile(target); err != nil {
		return "", nil, err
	}
	text, err = manifest.WithUID(p.File, text, p.UID)
	return target, text, err
}

func (p Pin) apply() error {
	target, text, err := p.edit()
	if err != nil {
		return err
	}
	info, err := os.Stat(target)
	if err != nil {
		return err
	}
	if err := atomicfile.Write(target, text, info.Mode().Perm()); err != nil {
		return err
	}
	owner := info.Sys().(*syscall.Stat_t)
	return os.Chown(target, int(owner.Uid), int(owner.Gid))
}

// manifests are those in the manifest folder that the kubelet can run too.
type manifests struct{ source.Preview }

func readManifests(ctx context.Context, cfg *config.Config) (manifests, error) {
	if cfg.StaticPodPath == "" {
		return manifests{}, nil
	}
	folder, err := filepath.Abs(cfg.StaticPodPath)
	if err != nil {
		return manifests{}, err
	}
	preview, err := (&source.Static{Node: cfg.NodeName, Use: manifest.InCluster}).PreviewPath(ctx, folder)
	return manifests{preview}, err
}

func (m manifests) of(c Container) (_ source.Pod, found bool) {
	at := slices.IndexFunc(m.Pods, func(pod source.Pod) bool { return pod.Namespace+"/"+pod.Name == c.Pod })
	if at < 0 || c.Source != podstate.FromFile {
		return source.Pod{}, false
	}
	return m.Pods[at], true
}

// origins returns the manifest of each running static pod.
func (m manifests) origins(running []Container) map[types.UID]podstate.Origin {
	all := map[types.UID]podstate.Origin{}
	for _, c := range running {
		if pod, found := m.of(c); found {
			all[c.PodUID] = pod.Origin
		}
	}
	return all
}

// knownTo returns the static pods whose UIDs a kubelet of that version will compute again.
func (k KubeletFacts) knownTo(version string) map[types.UID]podstate.Origin {
	if version != k.Version {
		return nil
	}
	return k.StaticPods
}

// planStaticPods decides how each running static pod survives the way back.
// known has those whose UID the kubelet will compute again.
func planStaticPods(all manifests, running []Container, known map[types.UID]podstate.Origin, mayRestart []string) (pins []Pin, report findings) {
	for _, file := range all.Skipped {
		report.note(doctor.Fail, "manifest", "Move it out of the folder, or it may replace the pod that it is a copy of.", "%s is a backup, which the kubelet would run", file)
	}
	for _, c := range slices.CompactFunc(slices.Clone(running), func(a, b Container) bool { return a.PodUID == b.PodUID }) {
		pod, found := all.of(c)
		if c.Source == podstate.FromAPI || found && (known[c.PodUID] == pod.Origin || pod.HashWithoutUID != "" && pod.UID == c.PodUID) {
			continue
		}
		pin := Pin{pod.Origin.File, c.PodUID}
		obstacle := errors.New("the manifest folder has no manifest of it that the kubelet can run")
		if found {
			_, _, obstacle = pin.edit()
		}
		switch {
		case matches(mayRestart, c.Pod):
			report.note(doctor.Warn, "pod", "", "%s: the kubelet will replace or stop it", c.Pod)
		case obstacle != nil:
			report.note(doctor.Fail, "pod", "To accept that, give --allow-restart="+c.Pod, "%s: the kubelet would replace or stop it: %v", c.Pod, obstacle)
		default:
			pins = append(pins, pin)
			report.note(doctor.Warn, "pod", "Remove that line with your next edit, or the kubelet will not apply the edit.",
				"%s: to keep it running, its metadata.uid will be written into %s", c.Pod, pin.File)
		}
	}
	return pins, report
}
