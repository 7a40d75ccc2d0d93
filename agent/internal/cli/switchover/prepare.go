package switchover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"deckhand/agent/internal/cli/doctor"
	"deckhand/agent/internal/config"
	"deckhand/agent/internal/kubeletstate"
	"deckhand/agent/internal/noderelease"
)

// ErrAlready means that the unit already has the agent that was asked for.
var ErrAlready = errors.New("there is nothing to switch")

// Options are what the operator asks for.
type Options struct {
	To         Agent
	Timeout    time.Duration
	MayRestart []string
}

// A preparation collects the findings while a switch is planned.
type preparation struct {
	*Switch
	findings
}

// Prepare checks the node and plans a switch, given the last one. It changes nothing on the
// machine. The findings say what will restart; if one is a failure, the switch must not begin.
func Prepare(ctx context.Context, options Options, last *Switch) (*Switch, []doctor.Finding, error) {
	for _, pattern := range options.MayRestart {
		if _, err := path.Match(pattern, ""); err != nil || strings.Count(pattern, "/") != 1 {
			return nil, nil, fmt.Errorf("--allow-restart: %q is not NAMESPACE/POD, in which * stands for any text", pattern)
		}
	}
	u, err := checkUnits(ctx)
	if err != nil {
		return nil, nil, err
	}
	if err := needsSwitch(u, options.To); err != nil {
		return nil, nil, err
	}
	p := &preparation{Switch: &Switch{To: options.To, Phase: Changing, Timeout: options.Timeout, MayRestart: options.MayRestart, Process: u.process()}}
	if options.To == Deckhand {
		err = p.toDeckhand(ctx, u)
	} else {
		err = p.toKubelet(ctx, last)
	}
	if !u.enabled {
		p.note(doctor.Warn, "unit", "Run systemctl enable kubelet, unless another unit starts it.", "%s is not enabled", agentUnit)
	}
	return p.Switch, p.findings, err
}

// needsSwitch returns nil if the unit has the other agent, and [ErrAlready] only if the wanted one is up.
func needsSwitch(u unit, to Agent) error {
	chosen := Kubelet
	if u.execStart[0] == agentLink || isDeckhand(u.execStart[0]) {
		chosen = Deckhand
	}
	switch {
	case chosen == to && (u.pid == 0 || u.crashing() && time.Since(u.started) < settleTime):
		return fmt.Errorf("%s is already set to run %s, which is stopped or keeps exiting; see journalctl -u kubelet", agentUnit, to)
	case chosen == to:
		return ErrAlready
	case to == Kubelet && u.execStart[0] != agentLink:
		return fmt.Errorf("%s is Deckhand, and no switch has put it there; install the kubelet's package in the place of deckhand-kubelet", u.execStart[0])
	}
	return nil
}

// checkUnits returns the agent's unit, if it is one that can be switched.
func checkUnits(ctx context.Context) (unit, error) {
	own, ownErr := readUnit(ctx, "deckhand.service")
	u, err := readUnit(ctx, agentUnit)
	const byHand = "as docs/guides/switching.md describes under \"By hand\""
	switch {
	case ownErr != nil || err != nil:
		return u, cmp.Or(ownErr, err)
	case own.enabled || own.pid != 0:
		return u, errors.New("deckhand.service is enabled or running, and this command switches only " + agentUnit + "; disable it, or go back " + byHand)
	case !u.loaded:
		return u, errors.New("there is no " + agentUnit + ", or it is masked; switch " + byHand)
	case u.needsReload:
		return u, errors.New(agentUnit + " has changed on disk; run systemctl daemon-reload and systemctl restart kubelet first")
	case len(u.execStart) == 0 || filepath.Base(u.execStart[0]) != "kubelet":
		return u, errors.New(agentUnit + " does not start the kubelet directly; switch " + byHand)
	}
	return u, nil
}

func (p *preparation) toDeckhand(ctx context.Context, u unit) error {
	program, err := os.Executable()
	switch {
	case err != nil:
		return err
	case !strings.HasPrefix(program, "/usr/") && !strings.HasPrefix(program, "/opt/"):
		return fmt.Errorf("%s might be gone at the next boot; install Deckhand under /usr or /opt, and run that", program)
	case len(p.Process.Command) == 0:
		return errors.New(agentUnit + " is not running; start it, so that its flags and pods can be checked")
	case p.Process.Command[0] != u.execStart[0]:
		return errors.New(agentUnit + " runs another program than it names, so its flags cannot be carried over; restart it, or switch by hand")
	case !sameFile(u.execStart[0], fmt.Sprintf("/proc/%d/exe", u.pid)): // A return would start a kubelet that may give static pods other UIDs.
		return errors.New(u.execStart[0] + " has been replaced since it was started; run systemctl restart kubelet first")
	}
	var cfg *config.Config
	p.findings = doctor.Switch(ctx, func() (*config.Config, error) {
		flags, err := p.Process.flags()
		if err == nil {
			cfg, _, _, err = noderelease.Resolve(ctx, flags)
		}
		return cfg, err
	})
	if doctor.Failed(p.findings) {
		return nil
	}
	p.DropIn = dropIn(program, cfg.RootDir, u.execStart[1:])
	seen, problem := p.observe(ctx)
	if problem != nil {
		p.note(doctor.Fail, "node", "A switch could not be verified. Make the node well first.", "%v", problem)
	}
	p.Kubelet.Program = u.execStart[0]
	if p.Kubelet.Version, err = kubeletVersion(ctx, p.Kubelet.Program); err != nil {
		return err
	}
	manifests, err := readManifests(ctx, cfg)
	p.Kubelet.StaticPods = manifests.origins(seen.running)
	holders, devicesErr := kubeletstate.DeviceHolders(kubeletstate.DevicePluginDir)
	p.checkDeviceHolders(holders, seen.listed)
	p.announceRemovals(holders, seen.listed)
	p.announce(seen)
	return errors.Join(err, devicesErr)
}

func (p *preparation) toKubelet(ctx context.Context, last *Switch) error {
	text, err := os.ReadFile(dropInPath)
	if err != nil {
		return err
	}
	p.DropIn, p.Kubelet = string(text), last.Kubelet
	if p.Process.agent() != Deckhand {
		p.Process = last.Process
	}
	if len(p.Process.Command) == 0 || p.Kubelet.Program == "" {
		return errors.New(stored().Path + " is missing or damaged; go back as docs/guides/switching.md describes under \"By hand\"")
	}
	// The kubelet refuses an unknown flag before it prints its version.
	version, err := kubeletVersion(ctx, p.Kubelet.Program, p.Process.Command[1:]...)
	if isDeckhand(p.Kubelet.Program) {
		err = fmt.Errorf("%s is Deckhand", p.Kubelet.Program)
	}
	if err != nil {
		p.note(doctor.Fail, "kubelet", "Install the kubelet's package. If a flag is Deckhand's own, remove it and run systemctl restart kubelet.", "%v", err)
		return nil
	}
	p.note(doctor.OK, "kubelet", "", "%s takes the flags", version)
	cfg, err := p.Process.config()
	if err != nil {
		return err
	}
	seen, problem := p.observe(ctx)
	if p.OneWay = problem != nil; p.OneWay {
		p.note(doctor.Warn, "node", "It will stay with the kubelet even if that does not help.", "%v", problem)
	}
	manifests, err := readManifests(ctx, cfg)
	_, found := planStaticPods(manifests, seen.running, p.Kubelet.knownTo(version), p.MayRestart)
	p.findings = append(p.findings, found...)
	holders, devicesErr := kubeletstate.DeviceHolders(kubeletstate.DevicePluginDir)
	p.checkDeviceHolders(holders, seen.listed)
	p.announceRemovals(holders, seen.listed)
	p.announce(seen)
	return errors.Join(err, devicesErr)
}

// observe takes the containers to keep, and says why the node is not well, if it is not.
func (p *preparation) observe(ctx context.Context) (observation, error) {
	seen, err := (&systemdHost{Switch: p.Switch}).Observe(ctx)
	p.Keep, p.BootID = seen.toKeep(p.MayRestart), seen.bootID
	return seen, cmp.Or(err, seen.problem(p.To.other()))
}

// announce says what will restart, and what is not verified.
func (p *preparation) announce(seen observation) {
	if doctor.Failed(p.findings) {
		return
	}
	var excepted []string
	for _, c := range seen.running {
		if !slices.Contains(p.Keep, c) {
			excepted = append(excepted, c.Pod)
		}
	}
	for _, pod := range slices.Compact(excepted) {
		reason := "it has a container that is crashing or ending anyway"
		if matches(p.MayRestart, pod) {
			reason = "--allow-restart names it"
		}
		p.note(doctor.Warn, "restart", "", "%s may restart: %s", pod, reason)
	}
	p.note(doctor.OK, "restart", "", "%s will restart, as %s; containers that must keep running: %d", agentUnit, p.To, len(p.Keep))
}

// isDeckhand reports whether a path leads to this program, as with the package deckhand-kubelet.
func isDeckhand(program string) bool { return sameFile(program, "/proc/self/exe") }

func sameFile(one, other string) bool {
	a, aErr := os.Stat(one)
	b, bErr := os.Stat(other)
	return aErr == nil && bErr == nil && os.SameFile(a, b)
}

func kubeletVersion(ctx context.Context, program string, flags ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	output, err := exec.CommandContext(ctx, program, append([]string{"--version"}, flags...)...).Output()
	if exit, is := errors.AsType[*exec.ExitError](err); is {
		lines := strings.Split(strings.TrimSpace(string(exit.Stderr)), "\n")
		complaint := lines[len(lines)-1] // Notices of deprecated flags come first.
		return "", fmt.Errorf("%s would not start: %s", program, cmp.Or(complaint, exit.Error()))
	}
	return strings.TrimSpace(string(output)), err
}
