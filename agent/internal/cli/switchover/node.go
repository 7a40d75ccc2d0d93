package switchover

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/agent/internal/cluster/kube"
	"deckhand/agent/internal/config"
	"deckhand/agent/internal/noderelease"
	"deckhand/agent/internal/pod/checkpoint"
	"deckhand/agent/internal/podstate"
	"deckhand/internal/record"
)

const askTimeout = 20 * time.Second

// A node reads the runtime and the API server. It changes nothing.
type node struct {
	cfg    *config.Config
	client *kube.Client // made on first use
}

// observe adds the containers and the node's readiness to what the unit has told.
// keep has the containers whose exits matter.
func (n *node) observe(ctx context.Context, seen *observation, keep []Container) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	// The runtime is asked first, so that a container which has gone with its pod is seen to be deleted.
	listed, runtime, err := listRuntime(ctx, n.cfg.ContainerRuntimeEndpoint)
	if err != nil {
		seen.err = fmt.Errorf("the container runtime does not answer: %w", err)
		return
	}
	defer func() { _ = runtime.Close() }()
	seen.listed = listed
	for _, c := range keep {
		if c.MayFinish && listed.killed(ctx, runtime, c.ID) {
			seen.killed = append(seen.killed, c.ID)
		}
	}
	running := listed.running()
	for i, c := range running {
		running[i].unsteady = listed.crashLooping(ctx, runtime, c.ID)
	}
	var pods []*v1.Pod
	if n.cfg.Standalone() {
		seen.notReady = n.healthz(ctx)
	} else if pods, err = n.readCluster(ctx, seen); err != nil {
		seen.err = fmt.Errorf("the API server does not answer: %w", err)
	}
	seen.pods = wantedPods(pods)
	if n.cfg.Standalone() {
		pods = n.staticPods(ctx)
	}
	checkpoints := checkpoint.Store{Dir: record.Path(n.cfg.RootDir, "pods")}
	for _, c := range running {
		_, wanted := seen.pods[c.PodUID]
		stopping := c.Source == podstate.FromAPI && !wanted && seen.err == nil || seen.agent == Deckhand && checkpoints.Stopping(c.PodUID, c.ID)
		if stopping && c.hasPreStop {
			seen.stopping = append(seen.stopping, "container "+c.Name+" of "+c.Pod)
		}
		var endsWithPod bool
		c.MayFinish, endsWithPod = lifetime(c, pods)
		c.unsteady = c.unsteady || stopping || endsWithPod
		seen.running = append(seen.running, c)
	}
}

// staticPods stands in for the mirror pods on a node that has no cluster.
func (n *node) staticPods(ctx context.Context) (pods []*v1.Pod) {
	all, _ := readManifests(ctx, n.cfg) // Prepare reports a folder that cannot be read. With no manifest, no container may finish.
	for _, pod := range all.Pods {
		pods = append(pods, pod.Pod)
	}
	return pods
}

// lifetime reports whether a container is meant to exit, and whether it is a sidecar that is stopped when its pod finishes.
func lifetime(c Container, pods []*v1.Pod) (mayFinish, endsWithPod bool) {
	at := slices.IndexFunc(pods, func(pod *v1.Pod) bool { return pod.Namespace+"/"+pod.Name == c.Pod }) // A static pod has its mirror's name.
	if at < 0 {
		return false, false
	}
	spec, _ := podstate.ContainerNamed(pods[at], c.Name)
	podFinishes := pods[at].Spec.RestartPolicy != v1.RestartPolicyAlways
	return podFinishes || spec.Role == podstate.Init || spec.Role == podstate.Ephemeral, podFinishes && spec.Role == podstate.Sidecar
}

func wantedPods(pods []*v1.Pod) map[types.UID]string {
	wanted := map[types.UID]string{}
	for _, pod := range pods {
		switch {
		case pod.DeletionTimestamp != nil, pod.Status.Reason == "DeadlineExceeded":
		case pod.Status.Phase == v1.PodFailed:
			wanted[pod.UID] = pod.Status.Reason
		default:
			wanted[pod.UID] = ""
		}
	}
	return wanted
}

// readCluster sets the node's readiness, and returns its pods.
func (n *node) readCluster(ctx context.Context, seen *observation) (_ []*v1.Pod, err error) {
	if n.client == nil {
		if n.client, err = noderelease.Client(n.cfg); err != nil {
			return nil, err
		}
	}
	object, err := n.client.Nodes().Get(ctx, n.cfg.NodeName)
	if err != nil {
		return nil, err
	}
	lease, err := n.client.Leases(v1.NamespaceNodeLease).Get(ctx, n.cfg.NodeName)
	if err != nil {
		return nil, err
	}
	var renewed time.Time
	if at := lease.Spec.RenewTime; at != nil {
		renewed = at.Time
	}
	seen.notReady = readiness(*seen, object, renewed, time.Duration(n.cfg.NodeLeaseDurationSeconds)*time.Second)
	return n.client.Pods("").List(ctx, "spec.nodeName="+n.cfg.NodeName)
}

// readiness believes a Ready condition only if the running process vouches for it: the last agent's stays in the Node.
func readiness(seen observation, node *v1.Node, leaseRenewed time.Time, leaseDuration time.Duration) error {
	if !leaseRenewed.After(seen.started) || time.Since(leaseRenewed) > leaseDuration {
		return fmt.Errorf("%s is not renewing the node's lease", seen.agent)
	}
	if strings.Contains(node.Status.NodeInfo.KubeletVersion, "+deckhand") != (seen.agent == Deckhand) {
		return fmt.Errorf("%s has not written the node's status", seen.agent)
	}
	at := slices.IndexFunc(node.Status.Conditions, func(c v1.NodeCondition) bool { return c.Type == v1.NodeReady })
	if at < 0 {
		return errors.New("the node has no Ready condition")
	}
	if ready := node.Status.Conditions[at]; ready.Status != v1.ConditionTrue {
		return fmt.Errorf("the node is not Ready: %s", ready.Message)
	}
	return nil
}

// healthz stands in for readiness on a node that has no cluster.
func (n *node) healthz(ctx context.Context) error {
	if *n.cfg.HealthzPort == 0 {
		return nil
	}
	address := net.JoinHostPort(n.cfg.HealthzBindAddress, strconv.Itoa(int(*n.cfg.HealthzPort)))
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+"/healthz", nil)
	if err != nil {
		return err
	}
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return fmt.Errorf("/healthz does not answer: %w", err)
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("/healthz answers %s", response.Status)
	}
	return nil
}
