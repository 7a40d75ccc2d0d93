// Package switchover changes which agent kubelet.service runs: the kubelet, or Deckhand
// through a drop-in. Both run in that one unit, so they never run at once.
//
// [Prepare] checks the node and plans a [Switch]. [Begin] stores it, and a unit of its own
// carries it out with [Resume], so that the command which asked for it may die.
//
// # Restarts
//
// The stored phase only moves forward, and all that a phase does can be repeated. So a
// switch that is killed or loses power goes on from its record, also after a reboot:
//
//	changing → verifying → switched
//	   │  └────────┴─────→ returning → verifying-return → returned
//	   └→ abandoned                           └─────────→ unverified
package switchover

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"deckhand/agent/internal/podstate"
	"deckhand/internal/sleep"
)

const (
	pollInterval = 2 * time.Second
	// settleTime is how long the node must stay well. An agent rejects or replaces a pod within seconds of its start.
	settleTime = 20 * time.Second
	// hurriedWait bounds the wait for stopping containers when the agent that stops them is in trouble.
	hurriedWait = 30 * time.Second
)

// An Agent is one of the two programs that the unit can run.
type Agent string

// The agents.
const (
	Kubelet  Agent = "kubelet"
	Deckhand Agent = "deckhand"
)

func (a Agent) String() string {
	if a == Deckhand {
		return "Deckhand"
	}
	return "the kubelet"
}

func (a Agent) other() Agent {
	if a == Deckhand {
		return Kubelet
	}
	return Deckhand
}

// A Phase is how far a switch has come.
type Phase string

// The phases. The last four are final.
const (
	Changing        Phase = "changing"
	Verifying       Phase = "verifying"
	Returning       Phase = "returning"
	VerifyingReturn Phase = "verifying-return"
	Switched        Phase = "switched"
	Abandoned       Phase = "abandoned"  // nothing was changed
	Returned        Phase = "returned"   // the first agent has the node again
	Unverified      Phase = "unverified" // the node is not well, and no agent is left to try
)

// A Switch is the plan for one change of agent, and its progress. The JSON names are the stored format.
type Switch struct {
	To    Agent `json:"to"`
	Phase Phase `json:"phase"`
	// Log is what the operator is told.
	Log []string `json:"log,omitempty"`

	// Timeout bounds each wait: for stopping containers, and for the node to be Ready.
	Timeout time.Duration `json:"timeout"`
	// MayRestart has patterns of the pods that need not keep their containers.
	MayRestart []string `json:"mayRestart,omitempty"`
	// OneWay means that the node was not well before, so that returning would not help.
	OneWay bool `json:"oneWay,omitempty"`

	// Process is how the agent ran. Both agents read the same configuration from it.
	Process Process `json:"process"`
	// DropIn is the text that makes the unit run Deckhand.
	DropIn string `json:"dropIn"`
	// Kubelet is what was true of the kubelet when it last gave the node to Deckhand.
	Kubelet KubeletFacts `json:"kubelet"`

	// Keep has the containers that must run on. A reboot since BootID excuses them.
	Keep   []Container `json:"keep,omitempty"`
	BootID string      `json:"bootID"`
}

// KubeletFacts decide whether a kubelet would know a static pod again: it derives
// the UID from the manifest and its path, in a way that differs between its versions.
type KubeletFacts struct {
	Program    string                        `json:"program"`
	Version    string                        `json:"version"`
	StaticPods map[types.UID]podstate.Origin `json:"staticPods,omitempty"`
}

// Pending reports whether the switch has begun and not ended.
func (s *Switch) Pending() bool {
	return slices.Contains([]Phase{Changing, Verifying, Returning, VerifyingReturn}, s.Phase)
}

// A host is all that a switch does to the machine. Each call can be repeated.
type host interface {
	Save(*Switch) error
	// Observe fails only if systemd cannot be asked.
	Observe(context.Context) (observation, error)
	Stop(context.Context) error
	HandBack(context.Context) error
	// Pin makes sure that the kubelet will adopt the running static pods, and returns the manifests that it has edited for that.
	Pin(context.Context) ([]Pin, error)
	// RemoveEarlierContainers removes the exited containers for which the kubelet could fail a pod with a device, and describes them.
	RemoveEarlierContainers(context.Context) ([]string, error)
	// Select chooses, durably, which agent the unit starts.
	Select(context.Context, Agent) error
	Start(context.Context) error
}

// A failure is an outcome of the switch. Any other error only interrupts it.
type failure struct{ error }

func (f failure) Unwrap() error { return f.error }

// A machine moves a switch through its phases.
type machine struct {
	*Switch
	host host
}

// run returns nil once the switch has ended, however it has. After an error it is to be run again.
func (m machine) run(ctx context.Context) error {
	for m.Pending() {
		err := m.act(ctx)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if _, isOutcome := errors.AsType[failure](err); err != nil && !isOutcome {
			return err
		}
		var line string
		m.Phase, line = m.next(err)
		if err := m.tell(line); err != nil {
			return err
		}
	}
	return nil
}

func (m machine) act(ctx context.Context) error {
	switch m.Phase {
	case Changing:
		return m.change(ctx, m.To)
	case Verifying:
		seen, err := m.verify(ctx, m.To, m.Keep)
		if err == nil {
			m.noteKept(seen)
		}
		return err
	case Returning:
		return m.change(ctx, m.To.other())
	default:
		seen, err := m.verify(ctx, m.To.other(), nil) // A lost container does not fail a return: no agent is left to try.
		m.noteLost(seen)
		return err
	}
}

// errNotQuiet means that the agent was left running, because it was not safe to stop it.
var errNotQuiet = errors.New("nothing was changed")

// next returns the phase that follows the current one's outcome, and what to tell of it.
func (m machine) next(failed error) (Phase, string) {
	from := m.To.other()
	switch {
	case m.Phase == Changing && failed == nil:
		return Verifying, fmt.Sprintf("Started %s. Watching the node and its containers.", m.To)
	case m.Phase == Verifying && failed == nil:
		return Switched, fmt.Sprintf("Switched: the node is Ready under %s.", m.To)
	case errors.Is(failed, errNotQuiet):
		return Abandoned, fmt.Sprintf("Gave up, and %v.", failed)
	case m.Phase == Verifying && m.OneWay:
		return Unverified, fmt.Sprintf("Failed: %v. It stays with %s, since it was not well before. See journalctl -u kubelet.", failed, m.To)
	case m.Phase == Changing, m.Phase == Verifying:
		return Returning, fmt.Sprintf("Failed: %v. Returning to %s.", failed, from)
	case m.Phase == Returning && failed == nil:
		return VerifyingReturn, fmt.Sprintf("Started %s. Watching the node.", from)
	case m.Phase == Returning:
		return VerifyingReturn, fmt.Sprintf("The return had a problem: %v. Watching the node.", failed)
	case failed == nil:
		return Returned, fmt.Sprintf("Returned: the node is Ready under %s. journalctl -u kubelet shows what went wrong.", from)
	default:
		return Unverified, fmt.Sprintf("The return failed too: %v. See journalctl -u kubelet.", failed)
	}
}

// tell adds a line to the log, and stores the switch.
func (m machine) tell(line string) error {
	m.Log = append(m.Log, line)
	return m.host.Save(m.Switch)
}

// change makes the unit run an agent. Once it has stopped the unit it always starts it, so the node is not left without one.
func (m machine) change(ctx context.Context, to Agent) error {
	seen, err := m.awaitQuiet(ctx, to)
	if err != nil {
		return err
	}
	if seen.agent == to { // An earlier try came this far.
		return m.host.Select(ctx, to)
	}
	if m.Phase == Changing && seen.agent != "" && seen.err == nil {
		m.Keep, m.BootID = seen.toKeep(m.MayRestart), seen.bootID
		if err := m.tell(fmt.Sprintf("Stopping %s.", to.other())); err != nil {
			return err
		}
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	ctx = context.WithoutCancel(ctx)
	if err := errors.Join(m.stopAndSelect(ctx, to), m.host.Start(ctx)); err != nil {
		return failure{err}
	}
	return nil
}

func (m machine) stopAndSelect(ctx context.Context, to Agent) error {
	if err := m.host.Stop(ctx); err != nil {
		return err
	}
	if to == Deckhand {
		return m.host.Select(ctx, to)
	}
	err := m.host.HandBack(ctx)
	if err == nil || m.Phase == Returning {
		pins, pinErr := m.host.Pin(ctx)
		for _, pin := range pins {
			m.Log = append(m.Log, fmt.Sprintf("Wrote a running pod's metadata.uid into %s.", pin.File))
		}
		err = errors.Join(err, pinErr)
	}
	if err == nil || m.Phase == Returning { // This cannot be undone, so it follows the steps that can call the switch off.
		removed, removeErr := m.host.RemoveEarlierContainers(ctx)
		for _, container := range removed {
			m.Log = append(m.Log, fmt.Sprintf("Removed %s.", container))
		}
		err = errors.Join(err, removeErr)
	}
	if err != nil && m.Phase == Changing { // On a return there is no better agent to stay with.
		return err
	}
	return errors.Join(err, m.host.Select(ctx, to))
}

// awaitQuiet waits until the agent that is to be stopped is not stopping a container that has
// a preStop hook. The kubelet keeps no record of its hooks, so the next agent would run it again.
func (m machine) awaitQuiet(ctx context.Context, to Agent) (observation, error) {
	hurried := m.OneWay || m.Phase == Returning
	deadline := time.Now().Add(m.Timeout)
	if hurried {
		deadline = time.Now().Add(hurriedWait)
	}
	for told := false; ; told = true {
		seen, err := m.host.Observe(ctx)
		if err != nil || seen.agent != to.other() {
			return seen, err
		}
		obstacle := seen.err
		if obstacle == nil && len(seen.stopping) > 0 {
			obstacle = fmt.Errorf("%s has a preStop hook and is being stopped", strings.Join(seen.stopping, ", "))
		}
		late := time.Now().After(deadline)
		switch {
		case obstacle == nil, hurried && (late || seen.err != nil):
			return seen, nil
		case late:
			return seen, failure{fmt.Errorf("%w: %w", errNotQuiet, obstacle)}
		case !told:
			if err := m.tell(fmt.Sprintf("Waiting: %v.", obstacle)); err != nil {
				return seen, err
			}
		}
		if !sleep.For(ctx, pollInterval) {
			return seen, ctx.Err()
		}
	}
}

// verify waits until one process of an agent has kept the node Ready, and the containers running, for settleTime.
// It returns its last observation, with a failure too.
func (m machine) verify(ctx context.Context, agent Agent, keep []Container) (observation, error) {
	deadline := time.Now().Add(m.Timeout)
	var started, wellSince time.Time
	for {
		seen, err := m.host.Observe(ctx)
		if err != nil {
			return seen, err
		}
		// After a reboot all containers are new, and an agent may fail until the runtime is up.
		rebooted := seen.bootID != m.BootID
		if lost := seen.lost(keep); len(lost) > 0 && !rebooted {
			return seen, failure{errors.New(strings.Join(lost, "; "))}
		}
		if seen.crashing && !rebooted {
			return seen, failure{fmt.Errorf("%s keeps exiting", agent)}
		}
		problem := seen.problem(agent)
		if problem == nil && !wellSince.IsZero() && !seen.started.Equal(started) {
			problem = fmt.Errorf("%s has restarted", agent)
		}
		switch {
		case problem != nil && time.Now().After(deadline):
			return seen, failure{fmt.Errorf("after %v, %w", m.Timeout, problem)}
		case problem != nil:
			wellSince = time.Time{}
		case wellSince.IsZero():
			started, wellSince = seen.started, time.Now()
		case time.Since(wellSince) >= settleTime:
			return seen, nil
		}
		if !sleep.For(ctx, pollInterval) {
			return seen, ctx.Err()
		}
	}
}

func (m machine) noteKept(seen observation) {
	running := slices.DeleteFunc(slices.Clone(m.Keep), func(c Container) bool { return !seen.runs(c.ID) })
	switch {
	case len(m.Keep) == 0:
	case seen.bootID != m.BootID:
		m.Log = append(m.Log, "The machine has rebooted meanwhile, so its containers are new.")
	default:
		m.Log = append(m.Log, fmt.Sprintf("Containers that kept running: %d. Finished or deleted meanwhile: %d.", len(running), len(m.Keep)-len(running)))
	}
}

// noteLost tells what a switch and its return have cost, unless a reboot has ended all containers anyway.
func (m machine) noteLost(seen observation) {
	if seen.bootID != m.BootID {
		return
	}
	for _, loss := range seen.lost(m.Keep) {
		m.Log = append(m.Log, fmt.Sprintf("Lost: %s.", loss))
	}
}
