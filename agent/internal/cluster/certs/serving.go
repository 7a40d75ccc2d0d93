package certs

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/cluster/kube"
	"deckhand/agent/internal/config"
	"deckhand/internal/atomicfile"
)

// A Node supplies the addresses that the serving certificate must cover.
type Node interface {
	Cached() *v1.Node
	Subscribe() <-chan struct{}
}

// Serving holds the HTTPS API's certificate: from the cluster, from the
// configured files, or self-signed.
type Serving struct {
	config  *config.Config
	renewer *renewer // nil unless the cluster signs it
	files   *reloader[*tls.Certificate]
	// selfSigned is closed once such a certificate exists. It is nil if none is used.
	selfSigned chan struct{}
}

// NewServing reads the certificate that there is, if any.
func NewServing(c *config.Config) *Serving {
	s := &Serving{config: c}
	paths := []string{c.TLSCertFile, c.TLSPrivateKeyFile}
	if c.ServerTLSBootstrap && !c.Standalone() {
		s.renewer = newRenewer(store{c.CertDir, "kubelet-server"}, certificatesv1.KubeletServingSignerName, certificatesv1.UsageServerAuth, c.NodeName)
		stored, _ := s.renewer.store.load() // One that is missing or damaged is replaced.
		s.renewer.current.Store(stored)
	} else if c.TLSCertFile == "" {
		paths = []string{filepath.Join(c.CertDir, "kubelet.crt"), filepath.Join(c.CertDir, "kubelet.key")}
		s.selfSigned = make(chan struct{})
	}
	if paths[0] != "" {
		s.files = &reloader[*tls.Certificate]{paths: paths, parse: func(contents [][]byte) (*tls.Certificate, error) { return parsePair(contents[0], contents[1]) }}
	}
	return s
}

// Certificate is for [tls.Config.GetCertificate].
func (s *Serving) Certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	if s.renewer != nil {
		if current := s.renewer.current.Load(); usable(current) {
			return current, nil
		}
	}
	if s.files == nil {
		return nil, cmp.Or(s.Expired(), errors.New("there is no serving certificate until the node's signing request is approved"))
	}
	if s.selfSigned != nil {
		select {
		case <-s.selfSigned:
		case <-hello.Context().Done():
			return nil, hello.Context().Err()
		}
	}
	return s.files.get()
}

// Unavailable returns why the HTTPS API has no valid certificate to serve, or nil.
func (s *Serving) Unavailable() error {
	if !*s.config.EnableServer || s.selfSigned != nil || s.renewer != nil && usable(s.renewer.current.Load()) {
		return nil
	}
	if err := s.Expired(); err != nil {
		return err
	}
	if s.files != nil {
		if _, err := s.files.get(); err != nil {
			return fmt.Errorf("the serving certificate cannot be read: %w", err)
		}
		return nil
	}
	if name := s.renewer.pending.Load(); name != nil {
		return fmt.Errorf("there is no serving certificate until request %s is approved and signed; kubectl certificate approve %[1]s", *name)
	}
	return errors.New("there is no serving certificate, and no request for one is pending; the agent's log says why")
}

// Run makes a self-signed certificate, or rotates one from the cluster until ctx ends.
func (s *Serving) Run(ctx context.Context, api *kube.Client, node Node) {
	if s.selfSigned != nil {
		defer close(s.selfSigned)
		if err := s.ensureSelfSigned(); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot store a self-signed serving certificate", "folder", s.config.CertDir)
		}
	}
	if s.renewer == nil {
		if s.selfSigned == nil {
			logExpiry(ctx, s.Expired)
		}
		return
	}
	changed := node.Subscribe()
	for ctx.Err() == nil {
		wanted := subjectAltNamesOf(node.Cached())
		if len(wanted.ips) == 0 && (len(wanted.hosts) == 0 || !s.config.Gate("AllowDNSOnlyNodeCSR")) {
			sleepBounded(ctx, maxSleep, changed)
			continue
		}
		if !s.due(wanted) {
			s.renewer.rest(ctx, s.renewer.untilRenewal(), changed)
			continue
		}
		outdated, err := s.obtain(ctx, api, wanted, node, changed)
		if !outdated {
			s.renewer.backOff(ctx, err, s.due(wanted))
		}
	}
}

// obtain requests a certificate for wanted. If the node's addresses change
// meanwhile, it gives up and reports the request as outdated.
func (s *Serving) obtain(ctx context.Context, api *kube.Client, wanted subjectAltNames, node Node, changed <-chan struct{}) (outdated bool, err error) {
	attempt, cancel := context.WithCancel(ctx)
	var watching sync.WaitGroup
	watching.Go(func() {
		for attempt.Err() == nil && !outdated {
			sleepBounded(attempt, maxSleep, changed)
			now := subjectAltNamesOf(node.Cached())
			outdated = !slices.Equal(now.hosts, wanted.hosts) || !slices.Equal(now.ips, wanted.ips)
		}
		cancel()
	})
	template := x509.CertificateRequest{DNSNames: wanted.hosts}
	for _, ip := range wanted.ips {
		template.IPAddresses = append(template.IPAddresses, net.ParseIP(ip))
	}
	err = s.renewer.obtain(attempt, api, template)
	cancel()
	watching.Wait()
	return outdated, err
}

// due reports whether the certificate is missing, old or lacks one of the wanted names.
func (s *Serving) due(wanted subjectAltNames) bool {
	if s.renewer.untilRenewal() <= 0 {
		return true
	}
	leaf := s.renewer.current.Load().Leaf
	return slices.ContainsFunc(slices.Concat(wanted.hosts, wanted.ips), func(name string) bool { return leaf.VerifyHostname(name) != nil })
}

// subjectAltNames are a node's DNS names and IP addresses, sorted.
type subjectAltNames struct{ hosts, ips []string }

func subjectAltNamesOf(node *v1.Node) (n subjectAltNames) {
	if node == nil {
		return n
	}
	for _, address := range node.Status.Addresses {
		if ip := net.ParseIP(address.Address); ip != nil {
			n.ips = append(n.ips, ip.String())
		} else if address.Address != "" && address.Type != v1.NodeInternalIP && address.Type != v1.NodeExternalIP {
			n.hosts = append(n.hosts, address.Address)
		}
	}
	slices.Sort(n.hosts)
	slices.Sort(n.ips)
	return subjectAltNames{slices.Compact(n.hosts), slices.Compact(n.ips)}
}

// ensureSelfSigned makes a certificate unless a matching pair of files exists. Such
// a pair is kept even if it has expired, since an administrator may have put it there.
func (s *Serving) ensureSelfSigned() error {
	if _, err := s.files.get(); err == nil {
		return nil
	}
	certificate, key, err := certutil.GenerateSelfSignedCertKey(s.config.NodeName, nil, nil)
	if err != nil {
		return fmt.Errorf("make a certificate: %w", err)
	}
	s.files.value, err = parsePair(certificate, key)
	if err != nil { // It is served even if the disk is full.
		return err
	}
	s.files.loaded = true
	if err := os.MkdirAll(s.config.CertDir, 0o755); err != nil {
		return err
	}
	if err := atomicfile.Write(s.files.paths[1], key, 0o600); err != nil {
		return err
	}
	return atomicfile.Write(s.files.paths[0], certificate, 0o644)
}
