package workloads

import (
	"context"
	"fmt"
	"maps"
	"time"

	"deckhand/agent/internal/pod/manifest"
)

// A Verb is something that an operator does to a workload or a bare Pod, and that is not in its manifest.
type Verb string

// The verbs.
const (
	Restart Verb = "restart" // replaces the pods as an update would, or runs a Job again
	Stop    Verb = "stop"    // removes the pods until Start, also after a reboot
	Start   Verb = "start"
	Trigger Verb = "trigger" // runs a CronJob now
)

// A Command is a verb with its object.
type Command struct {
	Verb Verb `json:"verb"`
	// Kind is "Pod" or a kind of workload.
	Kind      string `json:"kind"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

// Do records a command. It returns the name of the Job that it has made, if any.
func (m *Manager) Do(ctx context.Context, c Command) (job string, err error) {
	return ask(ctx, m, func(l *loop) (string, error) {
		defer m.inbox.Send(func(*loop) {}) // The next pass acts on it.
		if c.Kind == "Pod" {
			return "", l.doToPod(c)
		}
		return l.doToWorkload(c)
	})
}

func (l *loop) doToWorkload(c Command) (job string, err error) {
	key := c.Kind + " " + c.Namespace + "/" + c.Name
	if l.states[key] == nil || l.states[key].Removed {
		return "", fmt.Errorf("there is no %s", key)
	}
	s := l.states[key].clone()
	now := time.Now().Round(0)
	isCronJob := s.Spec.Kind == manifest.CronJob
	switch {
	case c.Verb == Stop:
		s.Stopped = true
	case c.Verb == Start:
		if s.Stopped && s.Rollout != nil {
			s.Rollout = &rollout{At: now, Waiting: true}
		}
		s.Stopped = false
	case s.Stopped:
		return "", fmt.Errorf("%s is stopped; deckhand start starts it", key)
	case c.Verb == Restart && s.paused():
		return "", fmt.Errorf("%s is paused; remove spec.paused from %s first", key, s.Spec.File)
	case c.Verb == Restart && !isCronJob:
		s.RestartedAt = now
		s.revise(now)
	case c.Verb == Trigger && isCronJob:
		job = s.addJob(s.Spec.Name+"-manual", now)
	default:
		return "", fmt.Errorf("cannot %s a %s; deckhand trigger is for a CronJob, and deckhand restart for the other kinds", c.Verb, c.Kind)
	}
	if err := l.stateRecord(key).Save(s); err != nil {
		return "", err
	}
	l.states[key] = s
	return job, nil
}

func (l *loop) doToPod(c Command) error {
	key := c.Namespace + "/" + c.Name
	for from, pods := range l.bare {
		pod, exists := pods[key]
		switch {
		case !exists:
			continue
		case c.Verb == Trigger:
			return fmt.Errorf("cannot %s a Pod; use deckhand restart", c.Verb)
		case c.Verb == Restart && pod.Stopped:
			return fmt.Errorf("pod %s is stopped; deckhand start starts it", key)
		case c.Verb == Restart:
			for _, snapshot := range l.Pods.AllSnapshots() { // It may run under a kubelet's UID.
				if podKey(snapshot.Pod) == key {
					l.restarted[snapshot.Pod.UID] = snapshot.Checkpoint.StartTime
					l.Pods.Recreate(snapshot.Pod.UID)
				}
			}
			return nil
		}
		pods = maps.Clone(pods)
		pod.Stopped = c.Verb == Stop
		pods[key] = pod
		if err := l.bareRecord(from).Save(pods); err != nil {
			return err
		}
		l.bare[from] = pods
		l.unsent[from] = true
		return nil
	}
	return fmt.Errorf("no Pod manifest defines %s; name its workload instead", key)
}
