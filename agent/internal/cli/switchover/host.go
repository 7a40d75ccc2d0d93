package switchover

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"deckhand/agent/internal/cli/doctor"
	"deckhand/agent/internal/kubeletstate"
	"deckhand/internal/atomicfile"
	"deckhand/internal/record"
	"deckhand/internal/terminal"
)

// A HandBack writes the kubelet's files in a root folder.
type HandBack func(ctx context.Context, rootDir string) error

// A systemdHost is the real machine.
type systemdHost struct {
	*Switch
	handBack HandBack
	node     *node // nil until the configuration has been read
	// out gets the lines of the log from printed on.
	out     io.Writer
	printed int
}

func (h *systemdHost) Save(s *Switch) error {
	h.printed = printFrom(h.out, s.Log, h.printed)
	return stored().Save(*s)
}

// printFrom prints the lines from one on, and returns how many there are.
func printFrom(out io.Writer, lines []string, from int) int {
	for _, line := range lines[min(from, len(lines)):] {
		_, _ = fmt.Fprintln(out, terminal.Sanitize(line)) // A switch goes on with nobody listening.
	}
	return len(lines)
}

func (h *systemdHost) readConfig() error {
	if h.node != nil {
		return nil
	}
	cfg, err := h.Process.config()
	if err != nil {
		return fmt.Errorf("the agent's configuration: %w", err)
	}
	h.node = &node{cfg: cfg}
	return nil
}

func (h *systemdHost) Observe(ctx context.Context) (observation, error) {
	u, unitErr := readUnit(ctx, agentUnit)
	bootID, err := record.BootID()
	if err := errors.Join(unitErr, err); err != nil {
		return observation{}, err
	}
	seen := observation{bootID: bootID, agent: u.process().agent(), started: u.started, crashing: u.crashing()}
	if seen.err = h.readConfig(); seen.err == nil {
		h.node.observe(ctx, &seen, h.Keep)
	}
	return seen, nil
}

// Stop and Start must not wait for other jobs: if the worker is being stopped, systemd orders them after its exit.
func (*systemdHost) Stop(ctx context.Context) error {
	return systemctl(ctx, "stop", "--job-mode=ignore-dependencies", agentUnit)
}

func (*systemdHost) Start(ctx context.Context) error {
	_ = systemctl(ctx, "reset-failed", agentUnit) // It forgets the other agent's restarts. It fails if systemd has unloaded the unit.
	return systemctl(ctx, "start", "--no-block", agentUnit)
}

func (h *systemdHost) HandBack(ctx context.Context) error {
	err := h.readConfig()
	if err == nil {
		err = h.handBack(ctx, h.node.cfg.RootDir)
	}
	if err != nil {
		return fmt.Errorf("handback: %w", err)
	}
	return nil
}

// Pin plans again what [Prepare] has announced, since a pod may have been replaced meanwhile.
func (h *systemdHost) Pin(ctx context.Context) (applied []Pin, err error) {
	if err := h.readConfig(); err != nil {
		return nil, err
	}
	listed, runtime, err := listRuntime(ctx, h.node.cfg.ContainerRuntimeEndpoint)
	if err != nil {
		return nil, err
	}
	defer func() { _ = runtime.Close() }()
	manifests, manifestErr := readManifests(ctx, h.node.cfg)
	version, versionErr := kubeletVersion(ctx, h.Kubelet.Program)
	if err := errors.Join(manifestErr, versionErr); err != nil {
		return nil, err
	}
	pins, found := planStaticPods(manifests, listed.running(), h.Kubelet.knownTo(version), h.MayRestart)
	if i := slices.IndexFunc(found, func(f doctor.Finding) bool { return f.Severity == doctor.Fail }); i >= 0 && h.Phase == Changing {
		return nil, errors.New(found[i].Detail)
	}
	for _, pin := range pins {
		if err := pin.apply(); err != nil {
			return applied, err
		}
		applied = append(applied, pin)
	}
	return applied, nil
}

func (h *systemdHost) RemoveEarlierContainers(ctx context.Context) ([]string, error) {
	if err := h.readConfig(); err != nil {
		return nil, err
	}
	return removeEarlierContainers(ctx, h.node.cfg.ContainerRuntimeEndpoint, kubeletstate.DevicePluginDir)
}

func (h *systemdHost) Select(ctx context.Context, agent Agent) error {
	if err := h.writeChoice(agent); err != nil {
		return err
	}
	return systemctl(ctx, "daemon-reload")
}

func (h *systemdHost) writeChoice(agent Agent) error {
	if agent == Kubelet {
		return atomicfile.Remove(dropInPath)
	}
	program, err := os.Executable()
	if err != nil {
		return err
	}
	if err := errors.Join(atomicfile.Symlink(program, agentLink), os.MkdirAll(filepath.Dir(dropInPath), 0o755)); err != nil {
		return err
	}
	return atomicfile.Write(dropInPath, []byte(h.DropIn), 0o644)
}
