// Package version names this build, and the Kubernetes release that it matches.
package version

const (
	// Deckhand is the product's own version.
	Deckhand = "0.1.0"
	// KubernetesMinor is the release whose kubelet is the reference.
	KubernetesMinor = "1.34"
	// Node is what the Node object and --version report.
	Node = "v" + KubernetesMinor + ".3+deckhand." + Deckhand
)
