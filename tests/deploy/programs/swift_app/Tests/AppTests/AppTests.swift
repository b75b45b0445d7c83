import Dispatch
import Lookup
import XCTest

final class AppTests: XCTestCase {
    func testInstancesAreMadeAndRunOnManyThreads() throws {
        let shared = try Instance(threads: 2)
        XCTAssertEqual(shared.inputs.map(\.name), ["ids"])
        XCTAssertEqual(shared.outputs[0].shape, [nil, 2])
        DispatchQueue.concurrentPerform(iterations: 100) { _ in
            for instance in [shared, try! Instance()] {
                let rows = try! instance.run([Tensor([2, 0] as [Int64], shape: [2])])[0]
                XCTAssertEqual(rows.shape, [2, 2])
                XCTAssertEqual(try! rows.values(), [4, 5, 0, 1] as [Float])
            }
        }
    }

    func testBadInputIsThrownAndTheInstanceLivesOn() throws {
        let instance = try Instance()
        let refused: [(Tensor, Int32)] = [
            (Tensor([7] as [Int64], shape: [1]), 5), (Tensor([1] as [Float], shape: [1]), 1),
            (Tensor([1] as [Int64], shape: [2]), 1), (Tensor([1] as [Int64], shape: [-1]), 1),
            (Tensor([1] as [Int64], shape: [Int.max]), 1), (Tensor([1] as [Int64], shape: []), 1),
        ]
        for (tensor, status) in refused {
            XCTAssertThrowsError(try instance.run([tensor])) {
                XCTAssertEqual(($0 as? Failure)?.status, status)
            }
        }
        XCTAssertThrowsError(try Instance(weights: URL(fileURLWithPath: "/dev/null"))) {
            XCTAssertTrue("\($0)".contains("truncated"))
        }
        XCTAssertEqual(try instance.run([Tensor([] as [Int64], shape: [0])])[0].shape, [0, 2])
    }
}
