package switchover

import (
	"fmt"
	"path"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"deckhand/agent/internal/podstate"
)

// A Container is one that was seen running. The JSON names are the stored format.
type Container struct {
	ID     string          `json:"id"`
	Name   string          `json:"name"`
	Pod    string          `json:"pod"` // with its namespace
	PodUID types.UID       `json:"podUID"`
	Source podstate.Source `json:"source"`
	// MayFinish marks one that is meant to exit, such as a Job's or an init container.
	MayFinish bool `json:"mayFinish,omitempty"`
	// unsteady marks one that could be stopped or crash under either agent, so that its end proves nothing.
	unsteady   bool
	hasPreStop bool
}

// An observation is the unit, the Node and the pods at one moment.
type observation struct {
	bootID string
	// agent is the one whose process the unit has, if any, and started is when that began.
	agent    Agent
	started  time.Time
	crashing bool

	// err means that the runtime or the API server could not be asked. The fields below are then incomplete.
	err error
	// notReady says why the node does not count as Ready under this process.
	notReady error
	listed   listing
	running  []Container
	// killed has the ids of containers that a signal has ended.
	killed []string
	// pods has the API server's pods that are still wanted, with the reason of each that the agent has failed.
	pods map[types.UID]string
	// stopping names the containers that have a preStop hook and are being stopped.
	stopping []string
}

func (o observation) runs(id string) bool {
	return slices.ContainsFunc(o.running, func(c Container) bool { return c.ID == id })
}

// problem says why the node is not well under an agent.
func (o observation) problem(agent Agent) error {
	switch {
	case o.agent != agent:
		return fmt.Errorf("%s is not running", agent)
	case o.err != nil:
		return o.err
	}
	return o.notReady
}

// toKeep returns the containers that a switch must not end.
func (o observation) toKeep(mayRestart []string) []Container {
	return slices.DeleteFunc(slices.Clone(o.running), func(c Container) bool { return c.unsteady || matches(mayRestart, c.Pod) })
}

func matches(patterns []string, pod string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		is, _ := path.Match(pattern, pod) // Prepare has refused a bad pattern.
		return is
	})
}

// lost describes each container that has ended or is about to, unless it has finished or its pod was deleted.
func (o observation) lost(keep []Container) (all []string) {
	if o.err != nil {
		return nil
	}
	for _, c := range keep {
		reason, wanted := o.pods[c.PodUID]
		switch {
		case c.Source == podstate.FromAPI && !wanted:
		case reason != "":
			all = append(all, fmt.Sprintf("pod %s was failed (%s)", c.Pod, reason))
		case !o.runs(c.ID) && (!c.MayFinish || slices.Contains(o.killed, c.ID)):
			all = append(all, fmt.Sprintf("container %s of %s has stopped", c.Name, c.Pod))
		}
	}
	return slices.Compact(all)
}
