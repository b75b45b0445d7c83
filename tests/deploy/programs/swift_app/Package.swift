// swift-tools-version:5.7
import PackageDescription

let package = Package(
    name: "App",
    dependencies: [.package(path: "../lookup")],
    targets: [.testTarget(name: "AppTests", dependencies: [.product(name: "Lookup", package: "lookup")])]
)
