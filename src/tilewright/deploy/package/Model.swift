// A model compiled by Tilewright. The C interface is in the module C@Name@.
//
//     let instance = try @Name@.Instance()
//     let outputs = try instance.run([Tensor(pixels, shape: [1, 3, 224, 224])])
//     let scores: [Float] = try outputs[0].values()
import C@Name@
import Foundation

public struct Failure: Error, CustomStringConvertible {
    /// One of the statuses in @name@.h.
    public let status: Int32
    public let description: String
}

private func refusal(_ message: String) -> Failure {
    Failure(status: Int32(TW_BAD_ARGUMENT), description: message)
}

private func check(_ call: (UnsafeMutablePointer<tw_error>) -> tw_status) throws {
    var error = tw_error()
    let status = call(&error)
    if status == TW_OK { return }
    let message = withUnsafeBytes(of: &error) { String(decoding: $0.prefix { $0 != 0 }, as: UTF8.self) }
    throw Failure(status: status, description: message)
}

/// A type of element, with NumPy's name for it.
public protocol Scalar { static var typeName: String { get } }
extension Float: Scalar { public static var typeName: String { "float32" } }
extension Double: Scalar { public static var typeName: String { "float64" } }
extension Bool: Scalar { public static var typeName: String { "bool" } }
extension Int8: Scalar { public static var typeName: String { "int8" } }
extension Int16: Scalar { public static var typeName: String { "int16" } }
extension Int32: Scalar { public static var typeName: String { "int32" } }
extension Int64: Scalar { public static var typeName: String { "int64" } }
extension UInt8: Scalar { public static var typeName: String { "uint8" } }
extension UInt16: Scalar { public static var typeName: String { "uint16" } }
extension UInt32: Scalar { public static var typeName: String { "uint32" } }
extension UInt64: Scalar { public static var typeName: String { "uint64" } }

/// Elements in row-major order.
public struct Tensor: Sendable {
    public let bytes: [UInt8]
    public let typeName: String
    public let shape: [Int]

    /// For any type, such as "float16".
    public init(bytes: [UInt8], typeName: String, shape: [Int]) {
        (self.bytes, self.typeName, self.shape) = (bytes, typeName, shape)
    }

    public init<Element: Scalar>(_ values: [Element], shape: [Int]) {
        self.init(bytes: values.withUnsafeBytes { Array($0) }, typeName: Element.typeName, shape: shape)
    }

    public func values<Element: Scalar>() throws -> [Element] {
        if typeName != Element.typeName { throw refusal("the tensor is \(typeName).") }
        let count = bytes.count / MemoryLayout<Element>.stride
        return Array(unsafeUninitializedCapacity: count) { memory, made in
            let whole = bytes.prefix(count * MemoryLayout<Element>.stride)
            UnsafeMutableRawBufferPointer(memory).copyBytes(from: whole)
            made = count
        }
    }
}

/// An input or an output.
public struct Port {
    fileprivate let raw: UnsafePointer<tw_port>

    public var name: String { String(cString: raw.pointee.name) }
    public var typeName: String { String(cString: raw.pointee.type_name) }
    /// With nil for a symbolic dimension.
    public var shape: [Int?] {
        (0..<Int(raw.pointee.ndim)).map { raw.pointee.shape[$0] < 0 ? nil : Int(raw.pointee.shape[$0]) }
    }

    fileprivate func bytes(at shape: [Int]) -> Int { shape.reduce(raw.pointee.element_bytes, *) }
}

private func ports(
    _ find: (Int, UnsafeMutablePointer<UnsafePointer<tw_port>?>?, UnsafeMutablePointer<tw_error>?) -> Int32
) -> [Port] {
    var found: [Port] = []
    var port: UnsafePointer<tw_port>?
    while find(found.count, &port, nil) == TW_OK, let raw = port { found.append(Port(raw: raw)) }
    return found
}

/// Several threads may run one instance at once.
public final class Instance: @unchecked Sendable {
    public let inputs = ports(tw_input)
    public let outputs = ports(tw_output)
    private var handle: OpaquePointer?

    /// By default it has the threads that it was compiled for, and the weights in the package's resource.
    public init(threads: Int32 = 0, deviceIndex: Int32 = 0, weights: URL? = nil) throws {
        var options = tw_options()
        options.size = UInt32(MemoryLayout<tw_options>.size)
        (options.threads, options.device_index) = (threads, deviceIndex)
        let path = (weights ?? Bundle.module.url(forResource: "@name@", withExtension: "weights"))?.path
        let copy = path.flatMap { strdup($0) }
        defer { free(copy) }
        options.weights_path = UnsafePointer(copy)
        try check { tw_create(&options, &handle, $0) }
    }

    deinit { tw_destroy(handle) }

    public func run(_ given: [Tensor]) throws -> [Tensor] {
        if given.count != inputs.count { throw refusal("the model takes \(inputs.count) inputs.") }
        var tensors: [tw_tensor] = []
        var held: [UnsafeMutableRawPointer] = []
        defer { held.forEach { $0.deallocate() } }
        // Swift lends an array's memory only in a closure, and one for each input could fill the stack.
        func hold(_ bytes: UnsafeRawBufferPointer) -> UnsafeMutableRawPointer {
            let copy = UnsafeMutableRawPointer.allocate(byteCount: bytes.count + 1, alignment: 64)
            UnsafeMutableRawBufferPointer(start: copy, count: bytes.count).copyMemory(from: bytes)
            held.append(copy)
            return copy
        }
        for (port, tensor) in zip(inputs, given) {
            if tensor.typeName != port.typeName || tensor.shape.count != port.shape.count {
                throw refusal("'\(port.name)' must be \(port.typeName), with \(port.shape.count) dimensions.")
            }
            let data = tensor.bytes.withUnsafeBytes(hold)
            let shape = tensor.shape.map { Int64($0) }.withUnsafeBytes(hold)
            var made = tw_tensor()
            try check { tw_wrap(port.raw, data, shape.assumingMemoryBound(to: Int64.self), &made, $0) }
            if port.bytes(at: tensor.shape) != tensor.bytes.count {
                throw refusal("'\(port.name)' has \(tensor.bytes.count) bytes, which do not fit its shape.")
            }
            tensors.append(made)
        }

        var results = [tw_tensor](repeating: tw_tensor(), count: outputs.count)
        try check { tw_run_allocating(handle, tensors, tensors.count, &results, outputs.count, $0) }
        defer { tw_release(&results, outputs.count) }
        return zip(outputs, results).map { port, result in
            let shape = (0..<Int(result.ndim)).map { Int(result.shape[$0]) }
            let bytes = UnsafeRawBufferPointer(start: result.data, count: port.bytes(at: shape))
            return Tensor(bytes: Array(bytes), typeName: port.typeName, shape: shape)
        }
    }
}
